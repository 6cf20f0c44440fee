"""`vmap`: a procedure of one example, run on a batch at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops, places
from eshkol_lang.data import List, Tensor
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Transformed
from eshkol_lang.library import random
from eshkol_lang.ops import sampling
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures, sizes
from eshkol_lang.tensors.abstract import Abstract, type_of
from eshkol_lang.tensors.op import as_array, current_handler, execute
from eshkol_lang.tensors.parameters import NUMBERS, operand
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.recording import lowered
from eshkol_lang.transforms.regions import as_one_op

library = Library()


@library.define("vmap")
def _vmap(f: Procedure, *, in_axes: Any = 0, out_axes: int = 0) -> Procedure:
    """`f` mapped over an axis of each tensor in its arguments, with the results stacked.

    `in-axes` is an axis, or a list of one for each argument, in which `#f` shares that argument.
    """
    return Transformed(call_mapped, f, in_axes, out_axes)


@library.control("xla/map")
def _map(k: Frame, f: Procedure, *tensors: Any, dimensions: List | None = None) -> Step:
    """`f` mapped over the `dimensions` of `tensors`, or over all. Each keeps its place."""
    ranks = [tensor.array.ndim for tensor in tensors if isinstance(tensor, Tensor)]
    rank = max(ranks, default=1)
    axes = [*(range(rank) if dimensions is None else map(_whole, dimensions))]
    for axis in sorted(a + rank if a < 0 else a for a in axes):
        f = _vmap(f, in_axes=axis, out_axes=axis)
    return f.enter(tensors, k)


def _whole(axis: Any) -> int:
    if type(axis) is not int:
        raise EshkolError("wrong-type", f"an axis to map over is an integer, got {mention(axis)}")
    return axis


def _is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def _is_result(value: Any) -> bool:
    return isinstance(value, (Tensor, *NUMBERS))


def _is_varying(value: Any) -> bool:
    return _is_result(value) and not isinstance(value, bool)


def _moved(array: Any, source: int, target: int) -> Any:
    if not (-array.ndim <= source < array.ndim and -array.ndim <= target < array.ndim):
        message = f"vmap finds no axis {source or target} in a tensor {type_of(array)}"
        raise EshkolError(
            "shape-mismatch", message, hint="to share an argument, give #f in :in-axes"
        )
    order = list(range(array.ndim))
    order.insert(target % array.ndim, order.pop(source))
    return array if order == sorted(order) else ops.permute(array, order)


def _batches(arguments: Sequence[Any], axes: Sequence[Any]) -> list[Any]:
    """Return the arrays to map over, each with its batch axis first."""
    if len(axes) != len(arguments):
        message = f"vmap has {len(axes)} :in-axes for {counted(len(arguments), 'argument')}"
        raise EshkolError("arity", message)
    arrays = [
        _moved(tensor.array, _whole(axis), 0)
        for argument, axis in zip(arguments, axes, strict=True)
        for tensor in (trees.leaves(argument, _is_tensor) if axis is not False else ())
    ]
    if not arrays:
        raise EshkolError(
            "wrong-type", "vmap needs a tensor to map over", hint="for a list, use map"
        )
    for array in arrays:
        if sizes.differ(array.shape[0], arrays[0].shape[0]):
            message = f"vmap needs one batch size, got {arrays[0].shape[0]} and {array.shape[0]}"
            label = f"it maps over {type_of(arrays[0])} and {type_of(array)}"
            raise EshkolError("shape-mismatch", message, label=label)
    return arrays


def call_mapped(
    k: Frame,
    procedure: Procedure,
    arguments: Sequence[Any],
    in_axes: Any,
    out_axis: int,
    name: str = "vmap",
) -> Step:
    """`name` is what maps, and JAX's name for the axis. Only `vmap` stacks `#t` and `#f`."""
    is_result = _is_result if name == "vmap" else _is_varying
    axes = list(in_axes) if isinstance(in_axes, List) else [in_axes] * len(arguments)
    batches, results = _batches(arguments, axes), []
    floats = [batch.dtype for batch in batches if dtypes.is_float(batch.dtype)]

    def stackable(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.array
        dtype = (numbers := operand(value)).natural_dtype
        return as_array(
            numbers, dtypes.in_effect(floats[0] if floats and dtype == dtypes.F64 else dtype)
        )

    def run(examples: list[Any]) -> list[Any]:
        with places.tracing(f"mapped by {name}", staged=True) as trace:
            trace.writable.add(random.generator())
            slices = [Tensor(example) for example in examples]
            trace.pinned.update(slices)  # A write to one would not reach the batch.
            supply = iter(slices)
            given = [
                argument if axis is False else trees.refill(argument, _is_tensor, supply)
                for argument, axis in zip(arguments, axes, strict=True)
            ]
            results.append(machine.call(procedure, *given))
            return [stackable(leaf) for leaf in trees.leaves(results[-1], is_result)]

    examples = [Abstract(batch.dtype, batch.shape[1:]) for batch in batches]
    if places.is_checking():
        outputs = [Abstract(y.dtype, (batches[0].shape[0], *y.shape)) for y in run(examples)]
    elif current_handler() is not execute:
        outputs = lowered(lambda f, xs: jax.vmap(f)(xs), run, batches, (), examples)
    else:
        outputs = as_one_op(name, lambda: _in_lanes(name, run, batches))
    stacked = (Tensor(_moved(output, 0, out_axis)) for output in outputs)
    return machine.give(trees.refill(results[-1], is_result, stacked), k)


def _in_lanes(name: str, run: Any, batches: Sequence[Any]) -> list[Any]:
    """Each lane draws from a generator of its own. The shared one advances if any lane drew."""
    state, drew = random.generator().array, []

    def lane(examples: list[Any], number: Any) -> Any:
        key = sampling.fold_in(state, number)
        with random.generating(key) as generator:
            outputs, failure = failures.collect(lambda: run(examples))
        drew.append(generator.array is not key)
        return [*map(jnp.asarray, outputs)], failure

    numbers = jnp.arange(2, 2 + batches[0].shape[0], dtype="uint32")  # 0 and 1 are `next-key`'s.
    try:
        outputs, failure = jax.vmap(lane, axis_name=name)([*map(jnp.asarray, batches)], numbers)
    except machine.Escape:
        message = (
            f"a continuation cannot leave {name}, because each lane would leave with its own value"
        )
        raise EshkolError("continuation", message) from None
    failures.report(failure)
    if drew[0]:
        random.next_key()
    return outputs
