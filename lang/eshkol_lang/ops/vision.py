"""Sampling images, and choosing among boxes: the module `eshkol/vision`."""
