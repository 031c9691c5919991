"""Augmentation of training images, applied on the device after either loader backend."""
