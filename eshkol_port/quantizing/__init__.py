"""Post-training quantisation: from a model of floats to one whose weights are 8-bit codes."""
