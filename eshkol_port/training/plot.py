"""The losses of a run, as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

_POINTS = 400


def write_plot(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    """A long run's training loss is shown as means of neighbouring steps."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    steps = np.array([(record["step"], record["loss"]) for record in history])
    means = np.array([each.mean(0) for each in np.array_split(steps, min(_POINTS, len(steps)))])
    axes.plot(*means.T, linewidth=1, marker="." if len(means) == 1 else None, label="training")
    if checks := [(x["step"], x["validation"]["loss"]) for x in history if "validation" in x]:
        axes.plot(*zip(*checks, strict=True), marker="o", markersize=4, label="validation")
    is_wide = means[:, 1].max() > 30 * means[:, 1].min() > 0
    axes.set(xlabel="step", ylabel="loss", yscale="log" if is_wide else "linear")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, format="svg", metadata={"Date": None})
