"""Examples for training: from files of many kinds, to batches of arrays."""
