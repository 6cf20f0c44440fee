"""Fitting a model's weights to data."""
