"""The loader backend that needs no DALI."""
