"""One typed config, and the flags and YAML that come from its declaration."""
