"""RaySGD's PyTorchTrainer, which trains any model from creator functions. It is built on Trainer."""
