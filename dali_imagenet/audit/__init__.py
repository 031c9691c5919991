"""`data audit`: likely wrong labels, pictures of no class, near-duplicates, and leaks between splits."""
