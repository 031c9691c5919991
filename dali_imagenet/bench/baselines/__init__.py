"""The loaders and training loops that the benchmarks compare ours with."""
