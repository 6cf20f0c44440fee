"""Taking unrounded codes through the ops that know nothing of quantisation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eshkol_import_onnx.quantized.unrounding import (
    MOVING,
    ONE,
    Coding,
    Sums,
    Unrounded,
    Values,
    refusal,
)
from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.graph.recorder import current_recorder
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

# These choose among codes or blend them, and so work as well on codes that have fractions.
_SELECTING = {
    *(ops.pad, ops.concat, ops.where, ops.resize, ops.max_pool),
    *(ops.maximum, ops.minimum, ops.clip, ops.relu),
}


def carried(values: Values, node: Node) -> Any:
    """Record `node` on what stands for its operands, and return what stands for its result."""
    held = {x: values.now.get(x) for _, x in node.call.tensors()}
    loose = {x: each for x, each in held.items() if isinstance(each, Sums | Unrounded)}
    first: Any = loose.get(node.call.arguments.get("x"))
    if len(loose) == 1 and _keeps_coding(values, node, first):
        return _on_floats(node, lambda x: first.numbers if x in loose else values.plain(x), first)
    if node.op in (ops.argmax, ops.argmin):
        return _same_result(node, values.plain)
    if all(dtypes.is_float(x.dtype) and not dtypes.is_narrow(x.dtype) for x in loose):
        return _same_result(node, lambda x: ops.cast(values.plain(x), x.dtype) if held[x] else x)
    if node.op not in MOVING | _SELECTING:
        raise refusal(f"{node.op.name} works on its codes")
    operands = {x for parameter, x in node.call.tensors() if parameter.kind == "array"}
    like = Unrounded(ONE, Coding(ONE), getattr(next(iter(loose.values())), "dtype", None))
    return _on_floats(
        node, lambda x: ops.cast(values.plain(x), dtypes.F32 if x in operands else x.dtype), like
    )


def _keeps_coding(values: Values, node: Node, held: Any) -> bool:
    if not (isinstance(held, Unrounded) and held.coding.is_single):
        return False
    scale = held.coding.scale
    if node.op is ops.max_pool and values.is_constant(scale):
        return bool((values.constants.array(scale) > 0).all())
    return node.op in MOVING


def _same_result(node: Node, operand: Callable[[Abstract], Abstract]) -> Any:
    return current_recorder().add(node.call.map_tensors(lambda _, x: operand(x)), node.result)


def _on_floats(node: Node, operand: Callable[[Abstract], Abstract], like: Unrounded) -> Any:
    """The results keep their shapes, whose free sizes other nodes use."""
    call = node.call.map_tensors(lambda _, x: operand(x))
    dtype = next(x.dtype for parameter, x in call.tensors() if parameter.kind == "array")
    results = [Abstract(dtype, each.shape) for each in node.tensors]
    current_recorder().add(call, results if isinstance(node.result, list) else results[0])
    return [replace(like, numbers=each) for each in results]
