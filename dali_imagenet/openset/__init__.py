"""How well a model rejects classes that it was not trained on."""
