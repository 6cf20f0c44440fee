"""The importer of Flax modules and JAX functions."""

from eshkol_port.plugin import Registry, hookimpl
from eshkol_references import is_function


@hookimpl
def register(registry: Registry) -> None:
    registry.importer("jax", "eshkol_import_jax.importer:import_object", accepts=is_function)
