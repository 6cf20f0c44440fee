"""The version of the format and of each operator set that a model or a function asks for."""

from __future__ import annotations

from pathlib import Path

import onnx

from eshkol_import_onnx.faults import Unsound
from eshkol_import_onnx.protos import nodes_in
from eshkol_lang.errors import EshkolError
from eshkol_onnx_ops import schemas

OLDEST_OPSET = 7
_FIRST_WITH_OPSETS = 3


def of_model(proto: onnx.ModelProto, path: Path) -> dict[str, int]:
    """Return the opset of each domain. As in ONNX Runtime, the default one is else the newest."""
    opsets = _imported(proto)
    if not opsets and 0 < proto.ir_version < _FIRST_WITH_OPSETS:
        opsets = {"": 1}
    if not opsets:
        raise Unsound("it names no opset, so it may be cut short")
    opsets = _supported({"": schemas.NEWEST_OPSET, **opsets}, proto.graph, str(path))
    if proto.ir_version > onnx.IR_VERSION:
        message = f"{path} has IR version {proto.ir_version}; the newest is {onnx.IR_VERSION}"
        raise EshkolError("unsupported", message, hint="export it again with an older onnx")
    return opsets


def of_function(
    function: onnx.FunctionProto, of_its_model: dict[str, int], path: Path
) -> dict[str, int]:
    subject = f"{path}: the function {function.name}"
    return _supported(of_its_model | _imported(function), function, subject)


def _imported(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """Of two versions of one domain, the higher counts."""
    entries = sorted(owner.opset_import, key=lambda each: each.version)
    return {schemas.domain_of(each.domain): each.version for each in entries}


def _supported(
    opsets: dict[str, int], body: onnx.GraphProto | onnx.FunctionProto, subject: str
) -> dict[str, int]:
    used = {(schemas.domain_of(node.domain), node.op_type) for node in nodes_in(body.node)}
    standard = (op_type for domain, op_type in used if not domain)
    if 0 < opsets[""] < OLDEST_OPSET and all(_is_unchanged(x, opsets[""]) for x in standard):
        opsets = opsets | {"": OLDEST_OPSET}
    for domain in sorted({"", *(domain for domain, _ in used)} & opsets.keys()):
        oldest, newest = 1 if domain else OLDEST_OPSET, schemas.newest_opset(domain)
        if not oldest <= opsets[domain] <= newest:
            opset = f"opset {opsets[domain]}" + f" of {domain}" * bool(domain)
            raise EshkolError(
                "unsupported",
                f"{subject} uses {opset}; opsets {oldest} to {newest} are supported",
                hint="export it again at one of those, or convert it with onnx.version_converter",
            )
    return opsets


def _is_unchanged(op_type: str, opset: int) -> bool:
    """Return whether the operator means at `opset` what it does at the oldest that is read."""
    schema = schemas.schema_of(op_type, OLDEST_OPSET)
    return schema is not None and schema.since_version <= opset
