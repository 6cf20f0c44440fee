"""The Eshkol language: a Scheme with tensors and differentiation, run on XLA through JAX."""
