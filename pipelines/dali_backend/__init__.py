"""The loader backend that runs on NVIDIA DALI."""
