"""From a jaxpr back to ops, so that what JAX has transformed can be exported."""
