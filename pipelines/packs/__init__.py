"""Packs: a split in a few memory-mapped shards. docs/packs.md gives the format."""
