"""The StableHLO exporter, and the reference that runs what it writes."""

from eshkol_port.plugin import Registry, hookimpl

TEXT, BYTECODE = ".mlir", ".stablehlo"


@hookimpl
def register(registry: Registry) -> None:
    suffixes = [TEXT, BYTECODE]
    registry.exporter("stablehlo", "eshkol_export_stablehlo.exporter:write", suffixes=suffixes)
    registry.reference("stablehlo", "eshkol_export_stablehlo.reference:OnXla", suffixes=suffixes)
