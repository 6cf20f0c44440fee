"""A model: its source, its weights, where it came from, and running it."""
