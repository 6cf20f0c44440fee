"""The ONNX importer, and ONNX Runtime as a reference for `verify`."""

import re

from eshkol_port.plugin import Registry, hookimpl

# A model starts with its IR version, and then the tag of another of its fields.
_MODEL_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")


@hookimpl
def register(registry: Registry) -> None:
    registry.importer(
        "onnx",
        "eshkol_import_onnx.importer:import_file",
        suffixes=[".onnx"],
        recognises=lambda head: _MODEL_START.match(head) is not None,
    )
    registry.reference("onnx", "eshkol_import_onnx.reference:OnnxRuntime")
    registry.reference("onnx-reference", "eshkol_import_onnx.reference:OnnxLibrary")
    registry.module(
        "onnx/import",
        "eshkol_import_onnx.language:module",
        prelude=["from-onnx-graph", "import-onnx", "load-onnx"],
    )
    registry.module("onnx/ml", "eshkol_onnx_ops.ml.ops:module")
