"""A run's folder: where it is, its lock, its logs and its plots."""
