"""Seeing inside a model: its graph, its costs, its gradients, and what changed."""
