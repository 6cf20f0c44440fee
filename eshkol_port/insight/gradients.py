"""The size of each weight's gradient, and which are too small, too large or no numbers."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from eshkol_lang.errors import aligned, counted, listing
from eshkol_port._arguments import finite_number, require
from eshkol_port.data.sources import Data
from eshkol_port.insight.gradient_plot import plotted
from eshkol_port.insight.words import AsText, as_json
from eshkol_port.model.model import Model, require_model
from eshkol_port.training.loop import first_step
from eshkol_port.training.options import read_options

VANISHING, EXPLODING = 1e-7, 1e3
NOT_FINITE, HEALTHY = "not finite", "ok"
_VERDICTS = NOT_FINITE, "exploding", "vanishing", "zero", HEALTHY
_ROWS_SHOWN = 20


class Statistics(NamedTuple):
    """Of one gradient's finite elements. `low`, `median` and `high` are of those that are not 0.

    `low` and `high` are the 5th and 95th percentiles of their magnitudes.
    """

    name: str
    verdict: str
    elements: int
    not_finite: int
    zeros: int
    norm: float
    largest: float
    low: float
    median: float
    high: float


@dataclass(frozen=True)
class Limits:
    vanishing: float = VANISHING
    exploding: float = EXPLODING

    def __post_init__(self) -> None:
        least, most = (finite_number(name, limit) for name, limit in vars(self).items())
        require(0 <= least < most, "vanishing", f"from 0 to below {most:g}", least)

    def judged(self, row: Statistics) -> Statistics:
        """The largest element decides, so a table with few rows in use does not seem to vanish."""
        if row.not_finite:
            return row._replace(verdict=NOT_FINITE)
        if row.largest > self.exploding:
            return row._replace(verdict="exploding")
        if not row.largest:
            return row._replace(verdict="zero")
        return row._replace(verdict="vanishing" if row.largest < self.vanishing else HEALTHY)


def statistics_of(gradients: Mapping[str, Any], limits: Limits) -> tuple[Statistics, ...]:
    return tuple(limits.judged(_summarized(*each)) for each in gradients.items())


def _summarized(name: str, gradient: Any) -> Statistics:
    sizes = np.abs(np.asarray(gradient)).astype(float).ravel()
    finite = sizes[np.isfinite(sizes)]
    moving, largest = finite[finite > 0], float(finite.max(initial=0))
    norm = largest and largest * float(np.linalg.norm(moving / largest))
    spread = np.percentile(moving, [5, 50, 95]).tolist() if largest else [0.0] * 3
    counts = sizes.size, sizes.size - finite.size, finite.size - moving.size
    return Statistics(name, HEALTHY, *counts, norm, largest, *spread)


@dataclass(frozen=True, repr=False)
class GradientReport(AsText):
    """`culprit` says which op first gave something that is not finite, and where."""

    weights: tuple[Statistics, ...]
    loss: float | None = None
    culprit: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_finite(self) -> bool:
        return not self.named(NOT_FINITE) and bool(np.isfinite(self.loss or 0))

    def named(self, verdict: str) -> list[str]:
        return [each.name for each in self.weights if each.verdict == verdict]

    def to_json(self) -> str:
        return as_json(vars(self) | {"weights": [each._asdict() for each in self.weights]})

    def to_svg(self) -> str:
        return plotted(self.weights).decode()

    def _repr_html_(self) -> str:
        return super()._repr_html_() + self.to_svg()

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        ranked = sorted(self.weights, key=lambda x: (_VERDICTS.index(x.verdict), -x.largest))
        rows = map(_cells, ranked[:_ROWS_SHOWN])
        yield from aligned([("WEIGHT", "GRADIENT", "NORM", "LARGEST", "MEDIAN", "ZEROS"), *rows])
        if rest := ranked[_ROWS_SHOWN:]:
            yield f"and {len(rest)} more"
        tally = (f"{len(names)} {each}" for each in _VERDICTS if (names := self.named(each)))
        loss = "" if self.loss is None else f" The loss is {self.loss:.5g}."
        yield f"\nOf {counted(len(ranked), 'gradient')}: {listing(tally)}.{loss}"
        yield from [f"First, {self.culprit}"] if self.culprit else []
        yield from (f"note: {text}" for text in self.notes)


def _cells(row: Statistics) -> tuple[str, ...]:
    sizes = ("" if row.not_finite else f"{x:.1e}" for x in (row.norm, row.largest, row.median))
    return row.name, row.verdict, *sizes, f"{row.zeros / max(1, row.elements):.0%}"


def debug_gradients(
    model: Model,
    data: Data,
    *,
    vanishing: float = VANISHING,
    exploding: float = EXPLODING,
    **options: Any,
) -> GradientReport:
    """Report on the gradient of the first step that `train` would take with these `options`."""
    require_model(model)
    limits = Limits(vanishing, exploding)
    with jax.enable_x64(True):
        step = first_step(model, data, read_options(options))
    gradients = {path: step.gradients[path] for path in _by_depth(model, step.gradients)}
    culprit = step.culprit and step.culprit.description
    if step.culprit and (span := step.culprit.span):
        culprit = "\n".join([f"{culprit}, at {span}", *span.excerpt(None)])
    weights = statistics_of(gradients, limits)
    return GradientReport(weights, step.loss, culprit, step.notes)


def _by_depth(model: Model, paths: Mapping[str, Any]) -> list[str]:
    """Return the paths in the order of their first use, or failing that of their names."""
    graph = model._graph
    read = [x for node in graph.nodes for x in node.operands] if graph else []
    used = dict.fromkeys(graph.weights[x].name for x in read if graph and x in graph.weights)
    named = sorted(paths, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), path))
    return [path for path in used | dict.fromkeys(named) if path in paths]
