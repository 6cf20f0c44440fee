"""Attention, and what goes with it in a transformer: the module `eshkol/attention`."""
