"""Saving a run, finding the checkpoint to resume from, and exporting weights."""
