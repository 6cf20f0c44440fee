"""A graph above its source, as one HTML page with no script and no other file."""

from __future__ import annotations

from dataclasses import replace
from html import escape
from pathlib import Path

from eshkol_lang.errors import Source, Span
from eshkol_port.insight.drawing.flow import Flow
from eshkol_port.insight.drawing.svg import Looks, as_svg
from eshkol_port.insight.words import printable

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; margin: .6rem 1rem; color: #1c2330; background: white }
h1, h2 { font-size: 1.05rem; margin: .3rem 10px } h1 small { font-weight: normal; color: #4a5464 }
figure { margin: 0; overflow-x: auto } a:hover rect { stroke-width: 2.4 !important }
pre { font-size: 13px; margin: 10px; overflow-x: auto; counter-reset: line }
pre span { scroll-margin-top: 40vh } pre :target { background: #ffc98f }
pre span::before { counter-increment: line; content: counter(line); color: #6b7686;
  display: inline-block; width: 3em }
"""


def as_page(flow: Flow, looks: Looks, title: str) -> str:
    sources: dict[Source, int] = {}

    def link(span: Span) -> str:
        return f"#source-{sources.setdefault(span.source, len(sources))}-{span.line}"

    figure = as_svg(flow, replace(looks, link=link))
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{_text(title)}</title><style>{_STYLE}</style>",
        f"<h1>{_text(title)} <small>Click a box for its line.</small></h1>",
        f"<figure>{figure}</figure>",
    ]
    for source, number in sources.items():
        lines = enumerate(source.text.expandtabs().rstrip().split("\n"), 1)
        listed = (f'<span id="source-{number}-{n}">{_text(x.rstrip())}</span>' for n, x in lines)
        parts += [f"<h2>{_text(Path(source.name).name)}</h2><pre>", *listed, "</pre>"]
    return "\n".join([*parts, "</html>\n"])


def _text(text: str) -> str:
    return escape(printable(text))
