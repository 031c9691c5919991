"""Everything that happens around the training step."""
