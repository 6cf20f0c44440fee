"""A convolution as one matrix product, which on the CPU is often the faster."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from eshkol_lang.ops.windows import Window

_MOST_CELLS = 25
"""Each cell of the window is a step to compile."""


def _counts(x: Array, window: Window) -> list[Any]:
    return [window.positions(axis, size) for axis, size in enumerate(x.shape[2:])]


def is_faster(x: Array, weight: Array, window: Window) -> bool:
    """It is if the windows need no copy, or a smaller one than reordering the weight would be."""
    cells, windows = math.prod(window.kernel), len(x) * math.prod(_counts(x, window))
    is_worthwhile = cells == 1 or (cells <= _MOST_CELLS and windows < len(weight))
    return is_worthwhile and x.dtype == "float32" and x.size > 0 and weight.size > 0


def convolve(x: Array, weight: Array, window: Window) -> Array:
    cells = list(_cells(x, window))
    if len(cells) == 1:
        return jnp.moveaxis(
            jnp.tensordot(cells[0], weight.reshape(weight.shape[:2]), (1, 1)), -1, 1
        )
    patches = jnp.stack([cell.swapaxes(0, 1) for cell in cells], 1)
    return jnp.tensordot(weight.reshape(*weight.shape[:2], -1), patches).swapaxes(0, 1)


def _cells(x: Array, window: Window) -> Iterator[Array]:
    """Yield, for each cell of the window, what lies there in all the windows."""
    spans = [(n - 1) * step + 1 for n, step in zip(_counts(x, window), window.stride, strict=True)]
    pads = window.padding(x.shape[2:])
    x = jnp.pad(x, [(0, 0), (0, 0), *pads]) if any(map(any, pads)) else x
    offsets = (range(0, window.reach(axis), step) for axis, step in enumerate(window.dilation))
    for at in itertools.product(*offsets):
        ends = [start + span for start, span in zip(at, spans, strict=True)]
        yield lax.slice(x, (0, 0, *at), (*x.shape[:2], *ends), (1, 1, *window.stride))
