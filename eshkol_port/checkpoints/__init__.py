"""Checkpoints of other frameworks: which of their tensors is which weight, and how it lies."""
