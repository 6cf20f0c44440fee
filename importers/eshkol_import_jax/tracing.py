"""A model's jaxpr, with as many of its inputs' sizes symbolic as its code allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.transforms.lowering.symbols import Symbols
from eshkol_port.porting.free_axes import Axis, Samples, name_for
from eshkol_references.calling import blaming, named
from eshkol_references.jax_models import JaxModel
from eshkol_references.samples import output_names

_MOST_LIMITS_TRIED = 8


@dataclass(frozen=True)
class Trace:
    """The jaxpr takes the `leaves` and then the `inputs`. It holds up to the sizes in `limits`."""

    jaxpr: ClosedJaxpr
    symbols: Symbols
    leaves: Mapping[str, Any]
    inputs: Mapping[str, TensorType]
    outputs: list[str]
    free: Mapping[Axis, str]
    limits: Mapping[str, int]


def freest_trace(
    model: JaxModel, samples: Samples, groups: list[list[Axis]]
) -> tuple[Trace, dict[Axis, str]]:
    """Free one group after another. Return also why the rest are fixed."""
    best, reasons = _trace(model, samples, {}, {}), dict[Axis, str]()
    tables = {n for x in (*best.leaves.values(), *best.jaxpr.consts) for n in np.shape(x)}
    for axes in (part for group in groups for part in _parts(group)):
        if not best.free.keys().isdisjoint(axes):
            continue
        shape = samples[axes[0].input].shape
        name = name_for(axes[0], len(shape), best.free.values())
        free = {**best.free, **dict.fromkeys(axes, name)}
        # `table[:length]` has that length only up to the table's own.
        lengths = sorted((n for n in tables if n >= shape[axes[0].position]), reverse=True)
        for limit in [{}, *({name: n} for n in lengths[:_MOST_LIMITS_TRIED] if axes[0].position)]:
            try:
                best = _trace(model, samples, free, {**best.limits, **limit})
                break
            except EshkolError as error:
                reasons = dict.fromkeys(axes, f"with it free, {error.message}") | reasons
    return best, reasons


def _parts(group: list[Axis]) -> Iterator[list[Axis]]:
    """Axes may have one size by chance, so those at each position are also tried alone."""
    yield group
    ordered = sorted(group, key=lambda axis: axis.position)
    parts = [list(axes) for _, axes in groupby(ordered, key=lambda axis: axis.position)]
    yield from parts if parts[1:] else ()


def _trace(
    model: JaxModel, samples: Samples, free: Mapping[Axis, str], limits: Mapping[str, int]
) -> Trace:
    variables = {name: sizes.variable(name) for name in free.values()}
    caps = [
        (sizes.minimum(variables[name], most), variables[name]) for name, most in limits.items()
    ]
    symbols = Symbols(list(variables.values()), caps)
    inputs = {
        name: TensorType(
            x.dtype,
            tuple(
                variables.get(free.get(Axis(name, n), ""), size) for n, size in enumerate(x.shape)
            ),
        )
        for name, x in samples.items()
    }
    leaves = {n: x for n, x in model.leaves.items() if isinstance(x, jax.Array | np.ndarray)}
    places: list[str] = []

    def run(weights: list[Any], arrays: list[Any]) -> list[Any]:
        given = dict(zip(leaves, weights, strict=True)), dict(zip(inputs, arrays, strict=True))
        results = named(model.run(*given))
        places.extend(results)
        return list(results.values())

    types = [jax.ShapeDtypeStruct(symbols.to_jax(x.shape), x.dtype) for x in inputs.values()]
    try:
        with blaming(model.name, "import"):
            leaves = {name: jax.device_put(x) for name, x in leaves.items()}
            jaxpr = jax.make_jaxpr(run)(list(leaves.values()), types)
    except EshkolError as error:
        error.message = symbols.renamed(error.message)
        raise
    return Trace(jaxpr, symbols, leaves, inputs, output_names(places, model.name), free, limits)
