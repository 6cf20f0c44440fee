"""The exporter of source that the public Eshkol compiler (tsotchke/eshkol 1.3.4) can take."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.folder_exporter("portable", "eshkol_export_portable.exporter:PortableExporter")
