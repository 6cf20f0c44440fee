"""Which axis of an output holds its classes, and whether every target fits them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors.sizes import Shape, show_shape
from eshkol_port.data.table import TARGET, Table

_ROUNDING = 1e-2  # Enough for bfloat16.
_FEATURE_AXES = {ops.linear: -1, ops.conv: 1, ops.conv_transpose: 1}


def sums_to_one(array: np.ndarray, axis: int) -> np.ndarray:
    """Return whether each line of `array` along `axis` holds probabilities."""
    return (abs(array.sum(axis, float) - 1) < _ROUNDING) & (array >= 0).all(axis)


def find_class_axis(
    output: np.ndarray, table: Table, named: int | None, graph: Graph | None, name: str
) -> int:
    """Return the one axis that the evidence allows.

    `output` is the value of the graph's output `name` for one batch, and `table` has examples.
    """
    target = table.columns[TARGET]
    axes = _axes_that_fit(output.shape, target.shape, named)
    if target.ndim == output.ndim:
        axes = _axes_of_shares(table, axes)
    for likely in _evidence(output, graph, name):
        axes = [axis for axis in axes if axis in likely] or axes
    if len(axes) > 1:
        raise EshkolError(
            "data",
            f"the classes of the output {show_shape(output.shape)} could lie along any of the"
            f" axes {listing(axes)}",
            hint="name one with --class-axis: 1 for [batch classes h w], -1 for [batch seq vocab]",
        )
    return axes[0]


def _axes_that_fit(
    output: tuple[int, ...], target: tuple[int, ...], named: int | None
) -> list[int]:
    rank, shown = len(output), show_shape(["n", *output[1:]])
    axes = [axis for axis in range(1, rank) if output[axis] > 1]
    axes = [axis for axis in axes if named in (None, axis, axis - rank)]
    if not axes:
        where = "no axis of two or more classes" if named is None else f"no classes on axis {named}"
        raise EshkolError("data", f"the output {shown} has {where}")
    labels = {axis: (*output[1:axis], *output[axis + 1 :]) for axis in axes}
    if fitting := [axis for axis in axes if target[1:] in (output[1:], labels[axis])]:
        return fitting
    shapes = " or ".join(dict.fromkeys(show_shape(["n", *each]) for each in labels.values()))
    raise EshkolError(
        "data",
        f"cross-entropy cannot pair the output {shown} with a target {show_shape(target)}",
        hint=f"target holds labels {shapes}, or probabilities {shown}",
    )


def _axes_of_shares(table: Table, axes: list[int]) -> list[int]:
    valid = {axis: sums_to_one(table.columns[TARGET], axis) for axis in axes}
    if fitting := [axis for axis in axes if valid[axis].all()]:
        return fitting
    axis = max(axes, key=lambda axis: valid[axis].mean())
    raise EshkolError(
        "data",
        f"{table.place(np.argwhere(~valid[axis])[0, 0], TARGET)} does not hold probabilities that"
        f" sum to 1 along axis {axis}",
        hint="a target of the output's shape is one-hot, or has a share for each class",
    )


def check_classes(table: Table, output: tuple[int, ...], axis: int) -> None:
    """Refuse the first target that does not fit the classes along `axis` of an output."""
    classes = output[axis]
    if table.columns[TARGET].ndim == len(output):
        _axes_of_shares(table, [axis])
    elif found := table.first(TARGET, lambda x: (x < 0) | (x >= classes) | (x % 1 != 0)):
        raise label_refusal(*found, classes)


def label_refusal(label: object, place: str, classes: int) -> EshkolError:
    message = f"the label {label} in {place} is not one of the output's classes, 0 to {classes - 1}"
    return EshkolError("data", message, hint="correct that example, or remove it")


def _evidence(output: np.ndarray, graph: Graph | None, name: str) -> Iterator[list[int]]:
    """Yield sets of likely axes, the most telling first."""
    axes = range(output.ndim)
    yield [axis for axis in axes if sums_to_one(output, axis).all()]
    with np.errstate(over="ignore"):
        yield [axis for axis in axes if sums_to_one(np.exp(output), axis).all()]
    if graph is None or (value := graph.outputs[name]).ndim != output.ndim:
        return
    yield _fixed_axes(value.shape)  # An image or a sequence may have any size, but not the classes.
    last = graph.producers().get(value)
    if last and last.op in _FEATURE_AXES:
        yield [_FEATURE_AXES[last.op] % output.ndim]


def _fixed_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, int)]
