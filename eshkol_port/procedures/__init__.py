"""Models as Eshkol procedures, and Eshkol procedures as models."""
