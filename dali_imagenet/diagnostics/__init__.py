"""The self-checks that a run and `dali-imagenet doctor` make on a GPU."""
