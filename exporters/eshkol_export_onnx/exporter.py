"""A model's source, recorded with free sizes, as an ONNX file."""

from __future__ import annotations

from importlib import metadata
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from eshkol_export_onnx import maps
from eshkol_export_onnx.emitter import GraphEmitter
from eshkol_export_onnx.opsets import OpsetTooOld
from eshkol_lang.errors import EshkolError
from eshkol_onnx_ops.schemas import NEWEST_OPSET
from eshkol_port.plugin import Export

PRODUCER = "eshkol-port"
OLDEST_OPSET = 17
NEWEST_RUNNABLE = 28
"""The newest that ONNX Runtime runs. The onnx library is ahead of it."""

# Protobuf cannot hold 2 GiB, and the graph needs some of that.
_INLINE_BYTES = 2**31 - 2**26


def write(export: Export, path: Path, producer: str = PRODUCER) -> None:
    name = Path(path.name.encode(errors="replace").decode())  # Protobuf takes only valid Unicode.
    graph = _graph(export, name.stem)
    opset = graph.opset_imports[""]
    model = ir.Model(
        graph,
        ir_version=onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]),
        producer_name=producer,
        producer_version=metadata.version("eshkol-port"),
        metadata_props=dict(export.provenance.metadata),
    )
    map_types = maps.keep_maps_for_outputs(graph)
    RemoveUnusedNodesPass()(model)
    data = None if _fits_in_one_file(graph) else f"{name}.data"
    ir.save(model, path, format="protobuf", external_data=data)
    if map_types:
        maps.declare(path, map_types)


def _fits_in_one_file(graph: ir.Graph) -> bool:
    """Only weights can go to another file. A constant put there would come back as a weight."""
    values = [x.value for node in graph.all_nodes() for x in node.attributes.values()]
    constants = sum(x.nbytes for x in values if isinstance(x, ir.TensorProtocol))
    if constants > _INLINE_BYTES:
        message = "the constants of this model take more than the 2 GB that an ONNX file holds"
        raise EshkolError("unsupported", message, hint="make the largest of them weights")
    weights = sum(x.const_value.nbytes for x in graph.initializers.values() if x.const_value)
    return constants + weights <= _INLINE_BYTES


def _graph(export: Export, title: str) -> ir.Graph:
    """Unless the user chose the opset, it rises to what the model needs."""
    opset = _opset(export)
    while True:
        try:
            return GraphEmitter(export, opset).build(title)
        except OpsetTooOld as refusal:
            if export.opset is not None:
                raise
            opset = refusal.needed


def _opset(export: Export) -> int:
    if export.opset is None:
        original = export.provenance.original
        return min(max((original and original.opset) or 0, OLDEST_OPSET), NEWEST_RUNNABLE)
    if not OLDEST_OPSET <= export.opset <= NEWEST_OPSET:
        hint = f"choose one from {OLDEST_OPSET} to {NEWEST_OPSET}"
        raise EshkolError("usage", f"cannot export at opset {export.opset}", hint=hint)
    return export.opset
