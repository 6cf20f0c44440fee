"""Source text and the forms read from it."""
