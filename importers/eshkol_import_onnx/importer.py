"""From an ONNX model to a port."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from eshkol_import_onnx.loading import holds_only_weights, load_model
from eshkol_import_onnx.quantized import dequantizing
from eshkol_import_onnx.quantized.stored_codes import restore_codes, set_codes_aside
from eshkol_import_onnx.quantized.tidying import is_quantized, tidy
from eshkol_import_onnx.skimming import skim_file
from eshkol_import_onnx.tensors import data_digests, elements
from eshkol_import_onnx.translation import translate
from eshkol_port.model.port import Original, Outside, Port
from eshkol_port.porting.pipeline import port_graph
from eshkol_port.porting.skeleton import port_weights


def import_file(path: Path, *, dequantize: bool = False, ops: Path | None = None) -> Port:
    proto = skim_file(path)
    if holds_only_weights(proto):
        tensors = map(ir.serde.deserialize_tensor, proto.graph.initializer)
        return port_weights([(str(each.name), elements(each, path)) for each in tensors])
    return import_proto(proto, path, dequantize=dequantize, ops=ops)


def import_proto(
    proto: onnx.ModelProto, path: Path, *, dequantize: bool = False, ops: Path | None = None
) -> Port:
    """`path` is where the model's external data is looked for, and what messages call it."""
    model = load_model(proto, path)
    original = Original("onnx", opset=model.opset, data_sha256=data_digests(model))
    small = set_codes_aside(model)
    graph, guessed = translate(model, ops)
    restore_codes(graph, small)
    notes = []
    if is_quantized(graph):
        guessed -= tidy(graph)
        if dequantize:
            dequantizing.dequantize(graph)
    elif dequantize:
        notes.append("nothing in the model is quantised, so --dequantize changed nothing")
    port = port_graph(graph, path.stem, original, dict(model.content.metadata_props))
    outside = port.provenance.weights
    paths = (each for each in port.weights if outside.get(each, Outside(each)).name in guessed)
    return replace(port, guessed_roles=tuple(paths), notes=(*port.notes, *notes))
