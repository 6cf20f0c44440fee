"""What lets a plugin write procedures in Python and JAX. `eshkol_port.plugin` has the names."""
