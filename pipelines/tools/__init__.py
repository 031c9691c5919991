"""Preparing, packing, checking and generating datasets."""
