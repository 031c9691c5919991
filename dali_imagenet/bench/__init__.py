"""Benchmarks that ship with the package: ours beside a peer, in one run."""
