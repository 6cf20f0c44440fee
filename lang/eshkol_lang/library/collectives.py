"""The effect `Distributed`: what the replicas of a program compute together."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from eshkol_lang import ops, places
from eshkol_lang.data import Keyword, Tensor, Unknown, make_list
from eshkol_lang.effects.definitions import Effect, Operation
from eshkol_lang.effects.tensor_ops import BoundOp
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import (
    Library,
    Primitive,
    Transformed,
    as_number,
    split_options,
    wrong_count,
)
from eshkol_lang.library import meshes
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import as_array, current_handler, execute
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.transforms import batching, trees
from eshkol_lang.transforms.points import is_numeric

library = Library()

_LANES = "pmap"
_REDUCTIONS = {"sum": ops.sum_, "mean": ops.mean, "max": ops.reduce_max, "min": ops.reduce_min}


def _reduction(op: Any) -> Callable[[Any], Any]:
    if not isinstance(op, Keyword) or op.name not in _REDUCTIONS:
        hint = f"it has {listing(f':{name}' for name in _REDUCTIONS)}"
        raise EshkolError("wrong-type", f"all-reduce has no :op {mention(op)}", hint=hint)
    return lambda stacked: _REDUCTIONS[op.name](stacked, 0)


def _gathering(axis: Any) -> Callable[[Any], Any]:
    if type(axis) is not int:
        raise EshkolError("wrong-type", f"all-gather needs a whole :axis, got {mention(axis)}")

    def joined(stacked: Any) -> Any:
        count, *shape = stacked.shape
        if not shape and axis == 0:
            return stacked
        if not -len(shape) <= axis < len(shape):
            part = TensorType(stacked.dtype, tuple(shape))
            raise EshkolError("shape-mismatch", f"all-gather finds no axis {axis} in a part {part}")
        at = axis % len(shape)
        beside = ops.permute(stacked, [*range(1, at + 1), 0, *range(at + 1, len(shape) + 1)])
        return ops.reshape(beside, [*shape[:at], count * shape[at], *shape[at + 1 :]])

    return joined


@dataclass(eq=False)
class Collective(Operation):
    """On a `Sharded`, which holds every replica's part, it needs no handler.

    Its second parameter is an option, for which `combiner` gives a function of the stacked parts.
    """

    combiner: Callable[[Any], Callable[[Any], Any]] = _reduction

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        option = (self.parameters or ())[1]
        positional, options = split_options(self.name, arguments, [option], 1)
        if not 1 <= len(positional) <= 2 - len(options):
            raise wrong_count(self.name, 1, 2, len(positional) + len(options))
        tree, setting, *_ = *positional, *options.values(), *self.fallbacks
        if unknown := trees.leaves(make_list([tree, setting]), lambda x: type(x) is Unknown):
            return machine.give(unknown[0], k)  # It may be sharded, and then performs nothing.
        combine = self.combiner(setting)
        leaves = trees.leaves(tree, lambda x: meshes.is_sharded(x) or is_numeric(x))
        if not any(map(meshes.is_sharded, leaves)):
            return super().enter([tree, setting], k)
        if not all(map(meshes.is_sharded, leaves)):
            message = f"{self.name} got a tree of which only some parts are sharded"
            raise EshkolError("wrong-type", message, hint="give it the sharded parts alone")
        parts = ((each.fields["stacked"], each.fields["devices"]) for each in leaves)
        wholes = (meshes.replicated(meshes.each_array(combine, x), on) for x, on in parts)
        return machine.give(trees.refill(tree, meshes.is_sharded, wholes), k)


def _constant(name: str, value: int, doc: str) -> Operation:
    return Operation(name, "Distributed", [], Primitive(name, lambda: value), doc=doc)


_ALONE = Primitive("alone", lambda tree, _: tree)
_OPERATIONS = [
    _constant("replica-index", 0, "The number of this replica, from 0."),
    _constant("replica-count", 1, "How many replicas there are."),
    Collective(
        "all-reduce",
        "Distributed",
        ["tree", "op"],
        _ALONE,
        (Keyword("sum"),),
        """The sum of the parts of a `Sharded`, or else of the trees that the replicas each give
        here. `:op` may be `:sum`, `:mean`, `:max` or `:min`.""",
    ),
    Collective(
        "all-gather",
        "Distributed",
        ["tree", "axis"],
        _ALONE,
        (0,),
        """The parts of a `Sharded`, or else the trees that the replicas each give here, joined
        along `:axis`, which is 0 unless given. Parts without axes make a vector.""",
        combiner=_gathering,
    ),
]
library |= {each.name: each for each in _OPERATIONS}
library["Distributed"] = Effect("Distributed", _OPERATIONS)


@library.define("%on-lanes")
def _on_lanes(f: Procedure) -> Procedure:
    """Return `f` mapped as by `vmap`, with a name for the axis. A gradient's `#f` stays `#f`."""
    if places.is_tracing(f"mapped by {_LANES}"):
        raise EshkolError(
            "device", "pmap cannot run inside pmap", hint="use vmap for the inner one"
        )
    return Transformed(batching.call_mapped, f, 0, 0, _LANES)


@library.define("%across-lanes")
def _across_lanes(operation: Collective, tree: Any, setting: Any, count: int) -> Any:
    gather = BoundOp(operation.name, lambda xs: jax.lax.all_gather(xs[0], _LANES), 1)
    combine = operation.combiner(setting)

    def stacked(x: Any) -> Any:
        if places.is_checking():
            return Abstract(x.dtype, (count, *x.shape))
        if current_handler() is not execute:
            hint = "call it on the result of pmap"
            raise places.stop(f"{operation.name} is called inside pmap in", hint)
        return gather.on([x])

    def combined(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return Tensor(combine(stacked(leaf.array)))
        numbers = operand(leaf)
        return as_number(combine(stacked(as_array(numbers, numbers.natural_dtype))))

    return trees.refill(tree, is_numeric, map(combined, trees.leaves(tree, is_numeric)))
