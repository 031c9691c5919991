"""Benchmarks that ship with the package: each times our code and a baseline (a "peer") in one run."""
