"""What the built-in names mean, read from their definitions, for `help` and the reference."""
