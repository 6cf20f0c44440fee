"""What stands for a tensor of codes once nothing is rounded."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from eshkol_import_onnx.quantized.constants import Constants, float_name
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.ops.codes import is_single
from eshkol_lang.ops.quantization import dequantize, quantize
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.quantization import spread

ONE = literal(np.float32(1))
MOVING = {
    *(ops.reshape, ops.permute, ops.transpose, ops.squeeze, ops.unsqueeze, ops.expand, ops.tile),
    *(ops.slice_, ops.gather, ops.take_along, ops.split, ops.flip),
}


@dataclass(frozen=True)
class Coding:
    scale: Abstract
    zero: Abstract | None = None
    axis: int = 1
    block: int = 0

    @property
    def is_single(self) -> bool:
        return is_single(self.scale) and (self.zero is None or is_single(self.zero))


@dataclass(frozen=True)
class Unrounded:
    """The numbers that codes of `dtype` would have stood for. It is None if their range is free."""

    numbers: Abstract
    coding: Coding
    dtype: dtypes.DType | None


@dataclass(frozen=True)
class Sums:
    """A product of codes that waits for its scale. A factor is codes, a zero and its axis."""

    layer: Callable[[Abstract, Abstract, Abstract | None], Abstract]
    left: tuple[Abstract, Abstract | None, int]
    right: tuple[Abstract, Abstract | None, int]
    channel: int
    bias: Abstract | None = None


def refusal(problem: str) -> EshkolError:
    message = f"the model cannot be dequantised, because {problem}"
    return EshkolError("unsupported", message, hint="import it without --dequantize")


class Values:
    """`now` holds what stands for each value of the old graph that has changed.

    `scales` has the one number by which the old graph dequantises some codes.
    """

    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.now: dict[Any, Any] = {}
        self.scales: dict[Abstract, Abstract] = {}
        self._graph = Graph()
        self._learned: Counter[int] = Counter()
        self._weights: dict[Any, Abstract] = {}

    @contextmanager
    def within(self, graph: Graph) -> Iterator[None]:
        self._learn()
        outer, self._graph = self._graph, graph
        yield
        self._learn()
        self._graph = outer

    def _learn(self) -> None:
        for node in self._graph.nodes[self._learned[id(self._graph)] :]:
            self.constants.learn(node)
        self._learned[id(self._graph)] = len(self._graph.nodes)

    def is_constant(self, value: Abstract | None) -> bool:
        self._learn()
        return self.constants.has(value)

    def coding(self, scale: Abstract, zero: Any, axis: int = 1, block: int = 0) -> Coding:
        return Coding(self.plain(scale), zero and self.plain(zero), axis, block)

    def plain(self, value: Abstract) -> Abstract:
        """Return a tensor to compute with. Codes come as floats."""
        held = self.now.get(value, value)
        if isinstance(held, Sums):
            return self.scaled(held, ONE)
        if not isinstance(held, Unrounded):
            return held
        scale, zero = self._spread(held.coding, held.numbers)
        steps = ops.divide(ops.cast(held.numbers, dtypes.F32), scale)
        return steps if zero is None else ops.add(steps, zero)

    def _spread(self, coding: Coding, x: Abstract) -> list[Any]:
        parts = (each and ops.cast(each, dtypes.F32) for each in (coding.scale, coding.zero))
        return [each and spread(each, x, coding.axis, coding.block) for each in parts]

    def as_output(self, value: Abstract) -> Abstract:
        """An output keeps its type, so codes are rounded there."""
        held = self.now.get(value, value)
        if not isinstance(held, Sums | Unrounded) or dtypes.is_float(value.dtype):
            return ops.cast(self.plain(value), value.dtype) if held is not value else value
        if isinstance(held, Sums) or held.dtype is None:
            raise refusal("one of its outputs holds integers that have no fixed scale")
        by = held.coding
        dtype = None if by.zero else held.dtype
        scale = ops.cast(by.scale, held.numbers.dtype)
        return quantize(held.numbers, scale, by.zero, dtype=dtype, axis=by.axis, block=by.block)

    def within_range(self, x: Abstract, coding: Coding, dtype: dtypes.DType) -> Unrounded:
        limits: Any = (ml_dtypes.finfo if dtypes.is_float(dtype) else ml_dtypes.iinfo)(dtype)
        scale, zero = self._spread(coding, x)
        ends = [
            ops.multiply(scale, float(end) if zero is None else ops.subtract(float(end), zero))
            for end in (limits.min, limits.max)
        ]
        low, high = (ops.cast(pick(*ends), x.dtype) for pick in (ops.minimum, ops.maximum))
        is_inside = self._is_within(x, low, high)
        return Unrounded(x if is_inside else ops.clip(x, low, high), coding, dtype)

    def _is_within(self, x: Abstract, low: Abstract, high: Abstract) -> bool:
        """Return whether `x` is only a choice among numbers that were clipped to the same range."""
        self._learn()
        node = self.constants.producers.get(x)
        if node and (node.op in MOVING or node.op is ops.max_pool):
            return not low.ndim and self._is_within(node.call["x"], low, high)
        if not (node and node.op is ops.clip):
            return False
        return self._equal(node.call["low"], low) and self._equal(node.call["high"], high)

    def _equal(self, first: Abstract | None, second: Abstract | None) -> bool:
        if first is second or first is None or second is None:
            return first is second
        if not (self.is_constant(first) and self.is_constant(second)):
            return False
        ours, theirs = (self.constants.array(x).astype(float) for x in (first, second))
        return np.array_equal(ours, theirs)

    def real(self, codes: Abstract, coding: Coding, dtype: dtypes.DType) -> Abstract:
        """Return the numbers that `codes` stand for."""
        held = self.now.get(codes)
        if isinstance(held, Unrounded) and self._is_same(held.coding, coding):
            return ops.cast(held.numbers, dtype)
        codes = self.plain(codes)
        is_fixed = self.is_constant(coding.scale) and self.is_constant(coding.zero)
        node = self.constants.producers.get(codes)
        if is_fixed and node and (before := self._before_moving(node, coding)):
            table = self.real(node.call["x"], before, dtype)
            return node.op(**node.call.arguments | {"x": table})
        numbers = _decoded(codes, coding, dtype)
        if not (is_fixed and self.is_constant(codes) and self.is_constant(numbers)):
            return numbers
        return self.weight(codes, self.constants.array(numbers))

    def _is_same(self, first: Coding, second: Coding) -> bool:
        is_aligned = first.is_single or (first.axis, first.block) == (second.axis, second.block)
        zeros = (each.zero or literal(0) for each in (first, second))
        return is_aligned and self._equal(first.scale, second.scale) and self._equal(*zeros)

    def _before_moving(self, node: Node, coding: Coding) -> Coding | None:
        """Return the coding of the stored codes that `node` looks up or rearranges."""
        if node.op not in MOVING - {ops.split} or not self.is_constant(node.call["x"]):
            return None
        if coding.is_single:
            return coding
        swaps = node.op is ops.transpose and node.call["x"].ndim == 2 and coding.scale.ndim == 1
        is_swap = swaps and (node.call["first"] - node.call["second"]) % 2 and not coding.block
        return replace(coding, axis=(coding.axis + 1) % 2) if is_swap else None

    def weight(self, codes: Abstract, array: np.ndarray) -> Abstract:
        """Return `array` as a weight that trains. Codes that are used twice give one weight."""
        if not (source := next(self.constants.sources(codes), None)):
            return literal(array)
        name = source.name
        key = name, array.dtype, array.shape, hash(array.tobytes())
        if key not in self._weights:
            self._weights[key] = self.constants.store(float_name(name), array, "trained")
        return self._weights[key]

    def scaled(self, sums: Sums, factor: Abstract) -> Abstract:
        """Return the product times a constant `factor`, which goes into its weight if it can."""
        (left, left_zero, rows), (right, right_zero, columns) = sums.left, sums.right
        held, own = self.now.get(left), ONE
        if isinstance(held, Unrounded) and held.coding.is_single:
            own = ops.cast(ops.reshape(held.coding.scale, []), dtypes.F32)
        elif left in self.scales:  # Rows of a table that is dequantised elsewhere stay one weight.
            own = ops.cast(ops.reshape(self.scales[left], []), dtypes.F32)
        x = self.real(left, self.coding(own, left_zero, rows), dtypes.F32)
        factor = ops.reshape(ops.cast(factor, dtypes.F32), [] if is_single(factor) else [-1])
        coding = self.coding(ops.divide(factor, own), right_zero, columns)
        bias = sums.bias and self.real(sums.bias, Coding(factor, None, 0), dtypes.F32)
        return sums.layer(x, self.real(right, coding, dtypes.F32), bias)


def _decoded(codes: Abstract, coding: Coding, dtype: dtypes.DType) -> Abstract:
    scale, zero = coding.scale, coding.zero
    broadcasts = not coding.block and any(x and x.ndim > 1 for x in (scale, zero))
    is_unrounded = coding.is_single and codes.dtype == dtypes.F32 and not scale.ndim
    if is_unrounded or (broadcasts and not coding.is_single):
        steps = ops.cast(codes, dtypes.F32)
        steps = steps if zero is None else ops.subtract(steps, ops.cast(zero, dtypes.F32))
        return ops.cast(ops.multiply(steps, ops.cast(scale, dtypes.F32)), dtype)
    wanted = None if dtype == scale.dtype else dtype
    return dequantize(codes, scale, zero, dtype=wanted, axis=coding.axis, block=coding.block)
