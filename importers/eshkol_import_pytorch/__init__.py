"""The importer of PyTorch modules and exported programs."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    pass
