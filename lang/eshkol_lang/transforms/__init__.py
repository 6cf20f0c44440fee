"""What JAX does to a procedure: compile it, differentiate it, or map it over a batch."""
