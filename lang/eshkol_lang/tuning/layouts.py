"""Tensors whose axes may lie in memory in any order."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

from jax import Array, lax
from jax.extend.source_info_util import current_name_stack, set_name_stack

Order = tuple[int, ...]
"""A tensor's axes, from the one that varies slowest in memory."""


def positions(order: Sequence[int], axes: Iterable[int]) -> Order:
    return tuple(map(order.index, axes))


class Laid:
    """A tensor that is made, in an order, when that is first asked for.

    `order` is the one that it has by itself. Any other costs a copy, unless it `is_free`.
    """

    def __init__(
        self, shape: Sequence[int], order: Order, make: Callable[[Order], Array], is_free: bool
    ) -> None:
        self.shape, self.order, self.is_free = tuple(shape), order, is_free
        self.size = math.prod(shape)
        self._make, self._made = make, dict[Order, Array]()
        self._scope = current_name_stack()  # A profile must not charge it to whoever asks.

    @staticmethod
    def of(array: Array, order: Order | None = None, *, is_free: bool = False) -> Laid:
        """The axes of `array` are the tensor's, in `order`."""
        own = tuple(range(len(array.shape))) if order is None else order

        def make(wanted: Order) -> Array:
            return array if wanted == own else lax.transpose(array, positions(own, wanted))

        return Laid([array.shape[own.index(n)] for n in range(len(own))], own, make, is_free)

    def in_order(self, order: Order) -> Array:
        if order not in self._made:
            with set_name_stack(self._scope):
                self._made[order] = self._make(order)
        return self._made[order]

    def plain(self) -> Array:
        return self.in_order(tuple(range(len(self.shape))))

    def lies_in(self, order: Order) -> bool:
        return self.is_free or are_alike(self.shape, self.order, order)

    def sorted(self, axes: Iterable[int]) -> Order:
        return tuple(sorted(axes, key=self.order.index))

    def transposed(self, permutation: Order) -> Laid:
        return Laid(
            [self.shape[axis] for axis in permutation],
            positions(permutation, self.order),
            lambda order: self.in_order(tuple(permutation[axis] for axis in order)),
            self.is_free,
        )

    def with_unit_axes(self, shape: Sequence[int]) -> Laid | None:
        """Return it reshaped, if that only adds or drops axes of size 1."""
        ours, theirs = ([n for n, size in enumerate(x) if size != 1] for x in (self.shape, shape))
        if [self.shape[n] for n in ours] != [shape[n] for n in theirs]:
            return None

        def carried(order: Order, source: list[int], target: list[int], rank: int) -> Order:
            moved = (target[source.index(axis)] for axis in order if axis in source)
            return tuple(next(moved) if axis in target else axis for axis in range(rank))

        def make(order: Order) -> Array:
            array = self.in_order(carried(order, theirs, ours, len(self.shape)))
            return lax.reshape(array, [shape[axis] for axis in order])

        return Laid(shape, carried(self.order, ours, theirs, len(shape)), make, self.is_free)


def are_alike(shape: Sequence[int], a: Order, b: Order) -> bool:
    """An axis of size 1 can move without moving any element."""
    return [n for n in a if shape[n] != 1] == [n for n in b if shape[n] != 1]
