"""The training step as CUDA graphs: captured once, then replayed with a few launches."""
