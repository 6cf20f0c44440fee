"""The importer of Flax modules and JAX functions."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    pass
