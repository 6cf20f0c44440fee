"""The ONNX exporter."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.exporter("onnx", "eshkol_export_onnx.exporter:write", suffixes=[".onnx"])
    registry.module(
        "onnx/export",
        "eshkol_export_onnx.language:module",
        prelude=["export-onnx", "make-onnx-model", "save-onnx", "to-onnx-graph"],
    )
