"""The QLMW exporter."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.exporter("qlmw", "eshkol_export_qlmw.exporter:write", suffixes=[".qlmw"])
