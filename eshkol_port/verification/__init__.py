"""Evidence that a port computes what its original does."""
