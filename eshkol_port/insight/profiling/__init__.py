"""Time, arithmetic and memory, by function and line."""
