"""Models of the Hugging Face libraries that are not built by name alone."""
