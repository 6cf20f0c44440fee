"""The safetensors exporter."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    target = "eshkol_export_safetensors.exporter:write"
    registry.exporter("safetensors", target, suffixes=[".safetensors"])
