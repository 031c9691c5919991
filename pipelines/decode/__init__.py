"""From an image's id to its bytes and pixels."""
