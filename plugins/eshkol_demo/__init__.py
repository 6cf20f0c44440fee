"""The `demo` command."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.command("demo", "eshkol_demo.command:demo")
