"""Published datasets, from the archives that they come in."""
