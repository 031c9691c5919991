"""Frozen features: computing and caching them, their linear and k-NN classifiers, and `probe`."""
