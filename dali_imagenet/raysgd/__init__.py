"""RaySGD's PyTorchTrainer: any model, from creator functions, on the one Trainer."""
