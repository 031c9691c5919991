"""The training loop. It knows nothing of ImageNet, flags or files."""
