"""Checks of a machine: `dali-imagenet doctor`, and the self-checks that training makes on a GPU."""
