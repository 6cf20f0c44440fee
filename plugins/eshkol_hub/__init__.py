"""The Hugging Face hub."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    pass
