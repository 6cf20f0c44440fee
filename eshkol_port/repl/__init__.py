"""Eshkol at a prompt."""
