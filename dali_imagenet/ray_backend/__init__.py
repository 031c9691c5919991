"""Ranks as Ray actors. Nothing outside this package imports Ray."""
