"""transformers' model classes, with paged attention plugged in."""
