"""A report as one HTML page, with no script and no other file."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

from eshkol_port.verification.report import Check, Depth, Fault, Report
from eshkol_port.verification.text import cells, conclusion, details, sections

OPENING = '<!doctype html><!-- eshkol-port verify --><html lang="en"><meta charset="utf-8">'

_STYLE = """
:root { color-scheme: light dark; --good: #1a7f55; --bad: #d1342b; --faint: #8889; --warn: #b07500 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem } h2 { font-size: 1.05rem; margin-top: 2rem }
table { border-collapse: collapse; width: 100% }
td { padding: .15rem 1rem .15rem 0; border-top: 1px solid var(--faint); overflow-wrap: anywhere }
td:first-child, td:nth-child(3) { white-space: nowrap }
pre { overflow-x: auto; padding: .6rem; background: #8882; font-size: 13px }
dl { display: grid; grid-template-columns: max-content 1fr; gap: 0 1rem } dd { margin: 0 }
.pass { color: var(--good) } .fail { color: var(--bad) } .other { color: var(--warn) }
svg text { font-size: 12px; fill: currentColor } svg circle { fill: currentColor }
svg line { stroke: var(--faint); stroke-width: .5 } svg polyline { stroke: gray; fill: none }
"""
_WIDTH, _HEIGHT, _LEFT, _BELOW, _MARGIN = 920, 320, 52, 30, 10


def as_page(report: Report) -> str:
    parts = [
        OPENING,
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>Verification: {report.verdict}</title><style>{_STYLE}</style>",
        f'<h1 class="{_colour(report.verdict)}">{escape(conclusion(report))}</h1>',
        *(f"<p>Note: {escape(text)}.</p>" for text in report.notes),
        *map(_fault, report.faults),
        "<h2>Error by depth</h2>",
        _plot(report.depths) if report.depths else "<p>No intermediate value was compared.</p>",
    ]
    for title, checks in sections(report):
        parts += [f"<h2>{escape(title)}</h2>", *_table(checks)]
    return "\n".join([*parts, "</html>\n"])


def _colour(status: str) -> str:
    return status if status in ("pass", "fail") else "other"


def _fault(fault: Fault) -> str:
    facts = [("at", f"{fault.file}:{fault.line}"), *details(fault)]
    listed = "".join(f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in facts)
    return f"<h2>{escape(fault.summary)}</h2><pre>{escape(fault.excerpt)}</pre><dl>{listed}</dl>"


def _table(checks: Sequence[Check]) -> Iterator[str]:
    """Failures come first, and inputs that all rows share are named once."""
    shared = checks[0].case if len({check.case for check in checks}) == 1 else ""
    yield f"<p>With {escape(shared)}.</p><table>" if shared else "<table>"
    for check in sorted(checks, key=lambda check: check.status):
        status, *rest = map(escape, [*cells(check), "" if shared else check.case, check.note])
        others = "".join(f"<td>{cell}</td>" for cell in rest)
        yield f'<tr><td class="{_colour(check.status)}">{status}</td>{others}</tr>'
    yield "</table>"


def _plot(depths: Sequence[Depth]) -> str:
    legend = (
        '<p>Each dot is a value, in the order of computation: <span class="pass">● agrees</span>'
        ' with one of the reference, or <span class="fail">◆ has none</span> that is within'
        " rounding. The line is the port's own rounding error, and an error of 0 lies on the floor."
        " Point at a dot for its source.</p>"
    )
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by depth">'
    return "\n".join([legend, opening, *_marks(depths), "</svg>"])


def _marks(depths: Sequence[Depth]) -> Iterator[str]:
    errors = (error for each in depths for error in (each.error, each.rounding))
    sizes = [error for error in errors if 0 < error < math.inf] or [1e-7]
    low = max(-17, math.floor(math.log10(min(sizes))))
    high = max(low + 2, min(1, math.ceil(math.log10(max(sizes)))))

    def x(position: int) -> float:
        return round(_LEFT + (position + 0.5) / len(depths) * (_WIDTH - _LEFT - _MARGIN), 1)

    def y(error: float) -> float:
        share = (math.log10(min(max(error, 10.0**low), 10.0**high)) - low) / (high - low)
        return round(_HEIGHT - _BELOW - share * (_HEIGHT - _BELOW - _MARGIN), 1)

    for power in range(low, high + 1):
        level = y(10.0**power)
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{level}" y2="{level}"/>'
        yield f'<text x="{_LEFT - 6}" y="{level + 4}" text-anchor="end">1e{power}</text>'
    for position in range(0, len(depths), math.ceil(len(depths) / 10)):
        place = f'x="{x(position)}" y="{_HEIGHT - 8}"'
        yield f'<text {place} text-anchor="middle">{position + 1}</text>'
    points = " ".join(f"{x(n)},{y(each.rounding)}" for n, each in enumerate(depths))
    yield f'<polyline points="{points}"/>'
    for n, each in enumerate(depths):
        remark = f"line {each.line}: {each.op}, {each.error:.1e} from {each.node}"
        title = f"<title>{escape(remark)}</title>"
        if each.agrees:
            yield f'<circle class="pass" cx="{x(n)}" cy="{y(each.error)}" r="3">{title}</circle>'
        else:
            diamond = f"M{x(n)} {y(each.error) - 4}l4 4-4 4-4-4z"
            yield f'<path class="fail" fill="currentColor" d="{diamond}">{title}</path>'
