"""`graph`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax

from eshkol_port._arguments import require
from eshkol_port.insight.drawing.flow import Flow, flow_of_model
from eshkol_port.insight.drawing.page import as_page
from eshkol_port.insight.drawing.svg import Looks, as_svg
from eshkol_port.model.model import Model, require_model

FORMATS = "svg", "html"


def graph(model: Model, inputs: Mapping[str, Any] | None = None, *, format: str = "svg") -> str:
    """Return a picture of `model` by its functions, as the text of an SVG file or an HTML page.

    The costs that it marks are those for `inputs`, which by default are seeded.
    """
    require_model(model)
    with jax.enable_x64(True):
        flow = flow_of_model(model, inputs)
    return drawn(flow, format, Looks(), model._home.resolve().name if model._home.name else "")


def drawn(flow: Flow, format: str, looks: Looks, title: str = "") -> str:
    require(format in FORMATS, "the format", "svg or html", format)
    return as_svg(flow, looks) if format == "svg" else as_page(flow, looks, title or flow.root.name)
