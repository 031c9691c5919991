"""Checks of a machine: `dali-imagenet doctor`, and the decoder check that training makes itself."""
