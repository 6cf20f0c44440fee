"""Reading a tensor between its cells."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, Literal

import jax.numpy as jnp

from eshkol_lang.tensors.parameters import Array

Mode = Literal["nearest", "linear", "cubic"]
Border = Callable[[Array, int], Array]
"""Gives the cells of an axis that stand for others. One that is left outside reads as zero."""

REACH = {"linear": 1, "cubic": 2}
"""How many cells a filter reads on each side."""


def share(offset: Any, mode: str, a: float = -0.75) -> Any:
    """Return the weight of a cell that lies `offset` past the place that is read.

    Each piece is closed on its far side, so at a whole place the slope is the one to its right.
    """
    xp = offset.__array_namespace__()
    distance = xp.where(offset > 0, offset, -offset)
    is_near = (offset > -1) & (offset <= 1)
    if mode == "linear":
        return xp.where(is_near, 1 - distance, 0)
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (((distance - 5) * distance + 8) * distance - 4)
    return xp.where(is_near, near, xp.where(distance < 2, far, 0))


def clamped(cells: Array, size: int) -> Array:
    return jnp.clip(cells, 0, size - 1)


def _taps(at: Array, size: int, mode: str, border: Border | None) -> Iterator[tuple[Array, ...]]:
    """Yield each cell that is read on one axis, whether it exists, and its weight."""
    for step in range(1 - REACH[mode], 1 + REACH[mode]) if mode in REACH else [None]:
        cells = jnp.round(at) if step is None else jnp.floor(at) + step
        weight = jnp.ones_like(at) if step is None else share(cells - at, mode)
        cells = border(cells, size) if border else cells
        yield clamped(cells, size).astype(int), (cells >= 0) & (cells < size), weight


def terms(
    x: Array, images: Array, places: Sequence[Array], mode: str, border: Border | None = None
) -> Iterator[Array]:
    """Yield the weighted cells whose sum is `x`, which is `[batch … channels]`, at `places`.

    `images` and the place on each axis broadcast together, and the channels come after.
    """
    axes = [
        list(_taps(at, size, mode, border)) for at, size in zip(places, x.shape[1:-1], strict=True)
    ]
    for corner in itertools.product(*axes):
        cells, exist, weights = zip(*corner, strict=True)
        values = jnp.where(reduce(jnp.logical_and, exist)[..., None], x[images, *cells], 0)
        yield values * reduce(jnp.multiply, weights)[..., None].astype(x.dtype)
