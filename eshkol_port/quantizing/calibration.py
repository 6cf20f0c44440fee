"""Watching what enters each layer, and choosing which of those activations get rounded."""

from __future__ import annotations

import re
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.ops.quantization import qdq_conv, qdq_linear
from eshkol_lang.tensors.op import Call, observing
from eshkol_port.model.model import Model
from eshkol_port.model.staged import Staged
from eshkol_port.quantizing.batches import Data, batches
from eshkol_port.quantizing.padding import masks_in, without_padding
from eshkol_port.quantizing.ranges import METHODS, Histogram, Range

_CHANNEL_AXES = {qdq_linear: -1, qdq_conv: 1}
_MOST_NOISE = 0.1
_SHAPES_KEPT = 8  # Each shape of a batch is compiled, and that code takes memory.


def watch(model: Model, scales: Mapping[str, str], data: Data) -> dict[str, Histogram]:
    """Return what enters the layers of each weight. `scales` has the path of each one's scale."""

    @lru_cache(_SHAPES_KEPT)
    def compiled(_: Hashable) -> Staged:
        return Staged(lambda weights, batch: _entering(model, scales, weights, batch))

    seen = defaultdict[str, Histogram](Histogram)
    for batch in batches(data, model._program.inputs):
        masks, shapes = masks_in(batch), tuple(x.shape for x in jax.tree.leaves(batch))
        for (path, channel), arrays in compiled(shapes)(model._weights, batch).items():
            for x in arrays:
                seen[path].add(_finite(without_padding(np.asarray(x), masks, channel), path))
    return dict(seen)


def _entering(
    model: Model, scales: Mapping[str, str], weights: Mapping[str, Any], batch: Mapping[str, Any]
) -> dict[tuple[str, int], list[Any]]:
    """Return the layers' inputs, by their weight and their axis of channels.

    A layer is known by its scale, since its codes may be transposed on the way.
    """
    owners = {id(weights[scale]): path for path, scale in scales.items()}
    found: dict[tuple[str, int], list[Any]] = OrderedDict()

    def observe(call: Call, _: Any) -> None:
        if call.op in _CHANNEL_AXES and (path := owners.get(id(call["scale"]))):
            found.setdefault((path, _CHANNEL_AXES[call.op]), []).append(call["x"])

    with observing(observe):
        model._program.evaluate(weights, batch)
    return found


def _finite(x: np.ndarray, path: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        values = x.astype(np.float32, copy=False)
    if not np.isfinite(values).all():
        message = f"on the calibration data, NaN or infinity enters the layer of {path}"
        raise EshkolError("input", message, hint="leave out the examples that cause it")
    return values


def choose_ranges(seen: Mapping[str, Histogram], method: str) -> tuple[dict[str, Range], list[str]]:
    """Return the ranges of the activations that 8 bits serve well, and notes on the others.

    The layers of a list are decided together, so that they still fold.
    """
    groups = defaultdict(list)
    for path in seen:
        groups[re.sub(r"(?<![^.])\d+(?![^.])", "*", path)].append(path)
    ranges: dict[str, Range] = {}
    left = defaultdict(list)
    for glob, paths in groups.items():
        title = glob if paths[1:] else paths[0]
        if any(seen[path].is_empty for path in paths):
            left["the calibration data makes all zero"].append(title)
            continue
        chosen = {path: METHODS[method](seen[path]) for path in paths}
        if max(seen[path].noise(chosen[path]) for path in paths) > _MOST_NOISE:
            left["have outliers too large for 8 bits"].append(title)
        else:
            ranges |= chosen
    return ranges, [unrounded(why, titles) for why, titles in left.items()]


def unrounded(reason: str, paths: list[str]) -> str:
    return f"left in floats the activations that {reason}: the inputs of {listing(paths, 6)}"
