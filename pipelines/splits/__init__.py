"""Opening a split of a dataset as an index, on one rank or on many."""
