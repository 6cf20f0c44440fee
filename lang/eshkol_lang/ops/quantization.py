"""Quantised numbers, and arithmetic on them: the module `eshkol/quantization`."""
