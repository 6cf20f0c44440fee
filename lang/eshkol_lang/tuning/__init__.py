"""Making XLA's CPU code fast. It changes where numbers lie, and never what is computed."""
