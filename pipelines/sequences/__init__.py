"""Text and speech, as shards of a sample plan."""
