"""Types in annotations: reading them, and holding values to them."""
