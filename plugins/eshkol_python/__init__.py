"""Python from Eshkol, and Eshkol from Python."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    pass
