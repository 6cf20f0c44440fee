"""A model as a picture: one panel for each of its functions."""
