"""Losing nothing: who writes the run's folder, how it is saved, and where a run takes up again."""
