"""A model as a notebook shows it. Nothing is run."""

from __future__ import annotations

from contextlib import suppress
from html import escape

from eshkol_lang.errors import EshkolError
from eshkol_port.insight.drawing.flow import recorded_flow
from eshkol_port.insight.drawing.svg import Looks, as_svg
from eshkol_port.insight.words import printable
from eshkol_port.model.model import Model


def as_html(model: Model) -> str:
    """The graph is left out if it cannot be drawn."""
    figure = ""
    with suppress(EshkolError):
        figure = f'<div style="overflow-x: auto">{as_svg(recorded_flow(model), Looks())}</div>'
    heading, source = (escape(printable(x)) for x in (repr(model)[1:-1], model.source.expandtabs()))
    listing = f"<details{'' if figure else ' open'}><summary>model.esk</summary><pre>{source}</pre>"
    return f"<p>{heading}</p>{figure}{listing}</details>"
