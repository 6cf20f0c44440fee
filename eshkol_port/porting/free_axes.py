"""Which axes of a traced model's inputs stay free.

A tracer cannot see all that Python code does with a size. So a port with free sizes is tried
beside the model itself, and a size is fixed if they differ.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port.model.model import Model
from eshkol_port.model.port import Port
from eshkol_port.verification.run import verify

Samples = Mapping[str, np.ndarray]

BATCH, SEQUENCE = "batch_size", "sequence_length"
_SEQUENCE_RANK = 3


class Axis(NamedTuple):
    input: str
    position: int


@dataclass(frozen=True)
class Traced:
    """A port, the names of its `free` axes, and the `reasons` why others are fixed."""

    port: Port
    free: Mapping[Axis, str]
    reasons: Mapping[Axis, str] = field(default_factory=dict)

    @cached_property
    def model(self) -> Model:
        return Model(self.port)

    def because(self, reasons: Mapping[Axis, str]) -> Traced:
        """Return it with reasons for the axes that have none."""
        return replace(self, reasons={**reasons, **self.reasons})


def candidates(samples: Samples) -> list[list[Axis]]:
    """Return the axes that may be free, in groups of one size, the batch first.

    An image keeps its height and width, and any axis of size 1 but the batch keeps that.
    """
    lengths = {Axis(name, n): size for name, x in samples.items() for n, size in enumerate(x.shape)}
    first = next(iter(lengths.values()), None)
    batch = [axis for axis, size in lengths.items() if (axis.position, size) == (0, first)]
    rest = {axis: size for axis, size in lengths.items() if axis not in batch and size > 1}
    sizes = dict.fromkeys(rest[axis] for axis in rest if samples[axis.input].ndim <= _SEQUENCE_RANK)
    groups = [batch, *([axis for axis in rest if rest[axis] == size] for size in sizes)]
    return [group for group in groups if group]


def without(groups: list[list[Axis]], fixed: Collection[Axis]) -> list[list[Axis]]:
    return [kept for group in groups if (kept := [axis for axis in group if axis not in fixed])]


def name_for(axis: Axis, rank: int, taken: Collection[str]) -> str:
    usual = BATCH if axis.position == 0 else SEQUENCE if axis.position == 1 or rank > 3 else None
    return usual if usual and usual not in taken else f"{axis.input}_size_{axis.position}"


def resized(samples: Samples, sizes: Mapping[Axis, int]) -> dict[str, np.ndarray]:
    arrays = dict(samples)
    for (name, position), size in sizes.items():
        arrays[name] = arrays[name].take(np.arange(size), position, mode="wrap")
    return arrays


def port_freely(thing: Any, samples: Samples, trace: Callable[[list[list[Axis]]], Traced]) -> Port:
    """`trace` frees what it can of some groups of axes."""
    groups = candidates(samples)
    doubts: dict[Axis, str] = {}
    while (traced := trace(groups)).free:
        if not (wrong := _misleading(thing, samples, traced)):
            break
        doubts |= dict.fromkeys(wrong, "with it free, the port differed from the model")
        groups = without(groups, wrong)
    notes = [*_fixed(samples, traced.free, traced.because(doubts).reasons)]
    if traced.free and not _agrees(thing, traced, resized(samples, dict.fromkeys(traced.free, 1))):
        notes.append("where the free sizes are 1, the port differs from the model")
    elif not traced.free and not _agrees(thing, traced, samples):
        notes.append("on the samples, the port differs from the model; verify finds the line")
    return replace(traced.port, notes=(*traced.port.notes, *notes))


def _misleading(thing: Any, samples: Samples, traced: Traced) -> list[Axis]:
    """Return the axes of one free size that should be fixed, if any."""
    largest = traced.port.provenance.largest_sizes
    by_name: dict[str, list[Axis]] = {}
    for axis, name in traced.free.items():
        by_name.setdefault(name, []).append(axis)

    def agrees_with_other(axes: Collection[Axis]) -> bool:
        """A near size and a far one are tried. All lengths are equal at the far one."""
        lengths = {axis: samples[axis.input].shape[axis.position] for axis in axes}
        near = {axis: size - 1 if size > 2 else size + 1 for axis, size in lengths.items()}
        longest = max((size for axis, size in lengths.items() if axis.position), default=0)
        far = {axis: 2 * (longest if axis.position else n) + 1 for axis, n in lengths.items()}
        far = {axis: min(n, largest.get(traced.free[axis], n)) for axis, n in far.items()}
        return all(_agrees(thing, traced, resized(samples, sizes)) for sizes in (near, far))

    groups = list(by_name.values())
    if not _agrees(thing, traced, samples):
        return groups[-1]
    if agrees_with_other(traced.free):
        return []
    return next((group for group in groups if not agrees_with_other(group)), groups[-1])


def _agrees(thing: Any, traced: Traced, inputs: Samples) -> bool:
    """Inputs that the model itself refuses show nothing against the port."""
    model = traced.model
    try:
        return verify(model, thing, inputs=inputs).verdict != "fail"
    except EshkolError as error:
        return error.code == "reference"


def _fixed(samples: Samples, free: Collection[Axis], reasons: Mapping[Axis, str]) -> Iterator[str]:
    """Nobody expects an axis of features to be free, so only batches and sequences are noted."""
    for name, x in samples.items():
        is_sequence = x.ndim == _SEQUENCE_RANK or (x.ndim == 2 and x.dtype.kind in "biu")
        for position in range(min(x.ndim, 1 + is_sequence)):
            if (axis := Axis(name, position)) not in free:
                size = x.shape[position]
                reason = reasons.get(axis) or "to free it, give a sample in which it is over 1"
                yield f"axis {position} of {name} is fixed at {size}: {reason}"
