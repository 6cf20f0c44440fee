"""From an ONNX model to a port."""

from __future__ import annotations

from pathlib import Path

import onnx

from eshkol_import_onnx.loading import load_model, parse_file
from eshkol_import_onnx.translation import translate
from eshkol_port.model.port import Original, Port
from eshkol_port.porting.pipeline import port_graph


def import_file(path: Path) -> Port:
    return import_proto(parse_file(path), path)


def import_proto(proto: onnx.ModelProto, path: Path) -> Port:
    """`path` is where the model's external data is looked for, and what messages call it."""
    model = load_model(proto, path)
    original = Original("onnx", opset=model.opset)
    return port_graph(translate(model), path.stem, original, dict(model.content.metadata_props))
