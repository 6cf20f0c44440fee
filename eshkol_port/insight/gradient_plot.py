"""The sizes of gradients as a picture, with a row for each weight."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

from eshkol_port.insight.words import printable

if TYPE_CHECKING:
    from eshkol_port.insight.gradients import Statistics

_COLOURS = {
    "ok": "#3b6fb6",
    "vanishing": "#a56a00",
    "zero": "#6b7686",
    "exploding": "#d1342b",
    "not finite": "#8b2fb0",
}
_MOST_NAMES, _LONGEST_NAME, _ROW_INCHES = 150, 64, 0.17
_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 8}


def plotted(weights: Sequence[Statistics], format: str = "svg") -> bytes:
    """A bar covers nine tenths of the magnitudes. A dot is the median, and a tick the largest."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_SETTINGS), warnings.catch_warnings(action="ignore"):  # type: ignore[arg-type]
        height = 1.2 + _ROW_INCHES * min(len(weights), _MOST_NAMES)
        axes = (figure := Figure(figsize=(10, height), layout="constrained")).subplots()
        for row, each in enumerate(weights):
            colour = _COLOURS[each.verdict]
            if each.largest:
                low, median, high, largest = map(
                    math.log10, (each.low, each.median, each.high, each.largest)
                )
                axes.plot([low, high], [row, row], color=colour, linewidth=3, alpha=0.4)
                axes.plot(median, row, ".", largest, row, "|", color=colour)
            if each.verdict != "ok":
                edge = axes.get_yaxis_transform()
                axes.text(1.01, row, each.verdict, color=colour, va="center", transform=edge)
        named = range(0, len(weights), 1 + len(weights) // _MOST_NAMES)
        axes.set_yticks(named, [_tail(printable(weights[row].name)) for row in named])
        axes.set_ylim(len(weights) - 0.3, -0.7)
        axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
        axes.xaxis.set_major_formatter(lambda power, _: f"{10.0**power:.0e}")
        axes.tick_params(labeltop=len(weights) > 30, length=0)
        axes.grid(axis="x", color="#e3e6eb")
        axes.spines[:].set_visible(False)
        title = "Magnitudes of each gradient: 5th to 95th percentile, median (dot), largest (tick)"
        figure.suptitle(title)
        metadata = {"Date": None} if format == "svg" else {}
        figure.savefig(file := io.BytesIO(), format=format, metadata=metadata, dpi=120)
    return file.getvalue()


def _tail(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"…{name[1 - _LONGEST_NAME :]}"
