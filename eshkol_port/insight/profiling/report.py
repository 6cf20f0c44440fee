"""`Profile`: a measurement by function and by line."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any

from eshkol_lang.errors import Source, aligned
from eshkol_port.insight.profiling.costs import Cost
from eshkol_port.insight.profiling.measuring import Measurement
from eshkol_port.insight.words import AsText, as_json, in_units, shortened

Row = Mapping[str, Any]
_Cell = Callable[[Row], str]

COLUMNS = "time", "flops", "memory", "bandwidth"
_LINES_SHOWN, _SOURCE_WIDTH = 15, 56
_NO_LINE = "(no line)"


@dataclass(frozen=True, repr=False)
class Profile(AsText):
    """What one call costs. `seconds` is on the clock, and the rows are measured apart from it.

    A row has `seconds`, `flops`, `bytes_read`, `bytes_written` and `bytes_per_second`, without
    those of the functions that it calls. So `functions` add up to the whole, and so do `lines`.
    """

    inputs: str
    seconds: float
    flops: int
    peak_bytes: int | None
    functions: tuple[Row, ...]
    lines: tuple[Row, ...]
    notes: tuple[str, ...]

    def to_json(self) -> str:
        return as_json(asdict(self))

    def __str__(self) -> str:
        return as_table(self)


def profile_of(measurement: Measurement, inputs: str) -> Profile:
    ledger = measurement.ledger
    own, inclusive = defaultdict[Any, Cost](Cost), defaultdict[Any, Cost](Cost)
    lines = defaultdict[tuple[Source, int] | None, Cost](Cost)
    called = {each for place in ledger.costs if place for each in place.invocation.chain()}
    calls = Counter((each.name, each.code) for each in called)
    for place, cost in ledger.costs.items():
        chain = [(x.name, x.code) for x in place.invocation.chain()] if place else [(_NO_LINE, 0)]
        own[chain[-1]] += cost
        lines[(place.span.source, place.span.line) if place and place.span else None] += cost
        for function in chain:
            inclusive[function] += cost
    by_function = [
        {"name": key[0], "calls": calls[key], **_figures(own[key])}
        | {"seconds_with_callees": cost.seconds}
        for key, cost in inclusive.items()
    ]
    by_line = [_line(line) | _figures(cost) for line, cost in lines.items()]
    flops = round(sum(cost.flops for cost in ledger.costs.values()))
    functions, rows = (_slowest_first(each) for each in (by_function, by_line))
    return Profile(
        inputs,
        measurement.seconds,
        flops,
        measurement.peak_bytes,
        functions,
        rows,
        (*ledger.notes,),
    )


def _slowest_first(rows: Sequence[Row]) -> tuple[Row, ...]:
    return tuple(sorted(rows, key=lambda row: -row["seconds"]))


def _line(line: tuple[Source, int] | None) -> dict[str, Any]:
    if line is None:
        return {"file": None, "line": None, "source": ""}
    source, number = line
    text = source.text.split("\n")[number - 1].strip()
    return {"file": source.name, "line": number, "source": text}


def _figures(cost: Cost) -> dict[str, float]:
    counts = {name: round(count) for name, count in asdict(cost).items()}
    rate = (cost.bytes_read + cost.bytes_written) / cost.seconds if cost.seconds else 0
    return counts | {"seconds": cost.seconds, "bytes_per_second": round(rate)}


def as_table(profile: Profile, shown: Collection[str] = COLUMNS) -> str:
    def share(key: str) -> _Cell:
        return lambda row: f"{row[key] / profile.seconds:.0%}"

    def amount(key: str, unit: str) -> _Cell:
        return lambda row: in_units(row[key], unit)

    choices = {
        "time": {"TIME": amount("seconds", "s"), "SHARE": share("seconds")},
        "flops": {"FLOPS": amount("flops", "")},
        "memory": {"WRITTEN": amount("bytes_written", "B")},
        "bandwidth": {"BANDWIDTH": amount("bytes_per_second", "B/s")},
    }
    figures = {title: cell for name in shown for title, cell in choices[name].items()}
    by_function: dict[str, _Cell] = {"FUNCTION": itemgetter("name"), "CALLS": _calls, **figures}
    if "time" in shown:
        by_function["WITH CALLEES"] = share("seconds_with_callees")
    by_line = {"LINE": _where, **figures, "SOURCE": _source}
    parts = [
        _opening(profile, shown),
        _table(by_function, profile.functions),
        _table(by_line, _abridged(profile.lines)),
    ]
    return "\n".join(["\n\n".join(parts), *(f"note: {text}" for text in profile.notes)])


def _opening(profile: Profile, shown: Collection[str]) -> str:
    totals = {"time": in_units(profile.seconds, "s"), "flops": in_units(profile.flops, "FLOPs")}
    if profile.peak_bytes is not None:
        totals["memory"] = f"{in_units(profile.peak_bytes, 'B')} at the peak"
    call = f"One call, with {profile.inputs}" if profile.inputs else "One call"
    opening = f"{call}: {', '.join(totals[name] for name in shown if name in totals)}."
    covered = sum(row["seconds"] for row in profile.lines) / profile.seconds
    return (
        f"{opening} The rows account for {covered:.0%} of that time."
        if "time" in shown
        else opening
    )


def _table(columns: Mapping[str, _Cell], rows: Sequence[Row]) -> str:
    return "\n".join(aligned([[*columns], *([cell(x) for cell in columns.values()] for x in rows)]))


def _abridged(lines: Sequence[Row]) -> Sequence[Row]:
    if not (rest := lines[_LINES_SHOWN:]):
        return lines
    total = Cost(**{key: sum(row[key] for row in rest) for key in asdict(Cost())})
    return [*lines[:_LINES_SHOWN], _line(None) | _figures(total) | {"title": f"{len(rest)} more"}]


def _calls(row: Row) -> str:
    return str(row["calls"] or "")


def _source(row: Row) -> str:
    return shortened(row["source"], _SOURCE_WIDTH)


def _where(row: Row) -> str:
    return f"{Path(row['file']).name}:{row['line']}" if row["file"] else row.get("title", _NO_LINE)
