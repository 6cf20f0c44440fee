"""Algebraic effects: operations, their handlers, and tensor ops as one such operation."""
