"""From an ONNX model to a port."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import onnx

from eshkol_import_onnx.loading import holds_only_weights, load_model, load_weights
from eshkol_import_onnx.quantized import dequantizing
from eshkol_import_onnx.quantized.stored_codes import restore_codes, set_codes_aside
from eshkol_import_onnx.quantized.tidying import is_quantized, tidy
from eshkol_import_onnx.skimming import skim_file
from eshkol_import_onnx.tensors import check_checksums, data_digests, data_files, elements
from eshkol_import_onnx.translation import translate
from eshkol_lang.errors import EshkolError
from eshkol_onnx_ops.table import Unsupported
from eshkol_port.model.port import Original, Outside, Port
from eshkol_port.porting.pipeline import port_graph
from eshkol_port.porting.skeleton import port_weights


def import_file(path: Path, *, dequantize: bool = False, ops: Path | None = None) -> Port:
    proto = skim_file(path)
    if holds_only_weights(proto):
        return _import_weights(proto, path)
    return import_proto(proto, path, dequantize=dequantize, ops=ops)


def _import_weights(proto: onnx.ModelProto, path: Path) -> Port:
    data_files(model := load_weights(proto, path))
    check_checksums(proto, path)
    named = []
    for name, value in model.content.graph.initializers.items():
        assert value.const_value is not None
        try:
            if value.const_value.dtype == onnx.TensorProto.STRING:
                raise Unsupported("strings")
            named.append((name, elements(value.const_value, path)))
        except Unsupported as feature:
            message = f"{path}: the weight {name} has {feature}, which is not supported"
            raise EshkolError("unsupported", message) from None
    return port_weights(named)


def import_proto(
    proto: onnx.ModelProto, path: Path, *, dequantize: bool = False, ops: Path | None = None
) -> Port:
    """`path` is where the model's external data is looked for, and what messages call it."""
    model = load_model(proto, path)
    original = Original("onnx", opset=model.opsets[""], data_sha256=data_digests(model))
    check_checksums(proto, path)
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
