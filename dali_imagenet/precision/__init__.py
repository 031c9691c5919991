"""Mixed precision: the trainer's precision modes, and the apex-style classes that they use."""
