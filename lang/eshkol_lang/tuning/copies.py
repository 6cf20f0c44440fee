"""Weights that many calls share, and that can so be transposed and joined beforehand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from eshkol_lang.tuning.layouts import Laid, Order
from eshkol_lang.tuning.products import is_tunable, product
from eshkol_lang.tuning.steps import Slot, Step, types_of

_FEW_ROWS = 64
"""With more, the time of a product is in its arithmetic, and not in starting threads."""

_MOST_BYTES = 2**30
"""A larger model may leave no room for copies."""


class Copy(NamedTuple):
    """The weights at `paths`, joined on their last axis, with their axes in `order`."""

    paths: tuple[str, ...]
    order: Order

    def made_of(self, weights: Mapping[str, Array]) -> Array:
        return jnp.concatenate([weights[path] for path in self.paths], -1).transpose(self.order)


Copies = dict[Copy, Array]


class CopiesWanted(Exception):
    """The trace must be made again, with these among its arguments."""

    def __init__(self, copies: set[Copy]) -> None:
        self.copies = copies


class Shelf:
    """`wanted` collects the copies that were asked for, but are not at hand."""

    def __init__(self, weights: Mapping[str, Array], copies: Mapping[Copy, Array]) -> None:
        floats = {path: x for path, x in weights.items() if x.dtype == "float32"}
        self.weights = floats if 4 * sum(x.size for x in floats.values()) <= _MOST_BYTES else {}
        self._copies, self.wanted = copies, set[Copy]()

    def taken(self, *paths: str) -> Steady:
        return Steady(self, paths)

    def in_order(self, copy: Copy) -> Array:
        first = Laid.of(self.weights[copy.paths[0]])
        if not copy.paths[1:] and first.lies_in(copy.order):
            return first.in_order(copy.order)
        if copy in self._copies:
            return self._copies[copy]
        self.wanted.add(copy)
        return copy.made_of(self.weights)


class Steady(Laid):
    def __init__(self, shelf: Shelf, paths: tuple[str, ...]) -> None:
        self.shelf, self.paths = shelf, paths
        shape, *others = (shelf.weights[path].shape for path in paths)
        shape = (*shape[:-1], shape[-1] + sum(x[-1] for x in others)) if others else shape
        order = tuple(range(len(shape)))
        super().__init__(shape, order, lambda x: shelf.in_order(Copy(paths, x)), is_free=True)


def siblings(steps: Sequence[Step]) -> Iterator[list[Step]]:
    """Yield the products of a few rows with several weights, such as queries, keys and values."""
    groups: dict[tuple[Slot, str], list[Step]] = defaultdict(list)
    for step in steps:
        if step.name == "dot_general" and is_tunable(step.equation):
            x, weight, _ = types_of(step.equation)
            is_linear = step.equation.params["dimension_numbers"] == (
                ((x.ndim - 1,), (0,)),
                ((), ()),
            )
            is_steady = isinstance(step.reads[1].value, Steady) and weight.ndim == 2
            if is_linear and is_steady and x.size <= _FEW_ROWS * x.shape[-1]:
                groups[step.reads[0], str(step.equation.params)].append(step)
    return (group for group in groups.values() if group[1:])


def multiply_together(group: Sequence[Step]) -> None:
    x, weights = group[0].reads[0].value, [step.reads[1].value for step in group]
    joined = weights[0].shelf.taken(*(path for each in weights for path in each.paths))
    whole, start = product(x, joined, **group[0].equation.params), 0
    columns = whole.order.index(len(whole.shape) - 1)
    for step, weight in zip(group, weights, strict=True):
        end = start + weight.shape[1]
        part = lax.slice_in_dim(whole.in_order(whole.order), start, end, axis=columns)
        step.writes[0].value = Laid.of(part, whole.order)
        start = end
