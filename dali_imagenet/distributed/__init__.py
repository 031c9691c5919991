"""Data parallelism: the ranks, and the gradient sync between them."""
