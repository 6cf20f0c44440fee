"""Fourier transforms, windows and filter banks: the module `eshkol/signal`."""
