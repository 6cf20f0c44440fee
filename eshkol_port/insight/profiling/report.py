"""`Profile`: a measurement by function and by line."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eshkol_lang.errors import Source, aligned
from eshkol_port.insight.profiling.costs import Cost
from eshkol_port.insight.profiling.measuring import Measurement
from eshkol_port.insight.words import AsText, as_json, in_units, shortened

Row = Mapping[str, Any]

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


def as_table(profile: Profile, columns: Collection[str] = COLUMNS, most: int = _LINES_SHOWN) -> str:
    def share(seconds: float) -> str:
        return f"{seconds / profile.seconds:.0%}"

    def figures(row: Row | None) -> Iterator[str]:
        if "time" in columns:
            yield in_units(row["seconds"], "s") if row else "TIME"
            yield share(row["seconds"]) if row else "SHARE"
        for column, title, key, unit in (
            ("flops", "FLOPS", "flops", ""),
            ("memory", "WRITTEN", "bytes_written", "B"),
            ("bandwidth", "BANDWIDTH", "bytes_per_second", "B/s"),
        ):
            yield from [in_units(row[key], unit) if row else title] * (column in columns)

    is_timed = "time" in columns
    functions = [("FUNCTION", "CALLS", *figures(None), "WITH CALLEES" * is_timed)] + [
        (x["name"], str(x["calls"] or ""), *figures(x), share(x["seconds_with_callees"]) * is_timed)
        for x in profile.functions
    ]
    lines = [("LINE", *figures(None), "SOURCE")] + [
        (_where(row), *figures(row), shortened(row["source"], _SOURCE_WIDTH))
        for row in profile.lines[:most]
    ]
    if rest := profile.lines[most:]:
        total = {key: sum(row[key] for row in rest) for key in asdict(Cost())}
        lines.append((f"{len(rest)} more", *figures(_figures(Cost(**total))), ""))
    whole = [
        *[in_units(profile.seconds, "s")] * is_timed,
        *[in_units(profile.flops, "FLOPs")] * ("flops" in columns),
        *[f"{in_units(profile.peak_bytes or 0, 'B')} at the peak"]
        * ("memory" in columns and profile.peak_bytes is not None),
    ]
    covered = share(sum(row["seconds"] for row in profile.lines))
    opening = f"One call{profile.inputs and ', with '}{profile.inputs}: {', '.join(whole)}."
    return "\n".join(
        [
            opening + f" The rows account for {covered} of that time." * is_timed,
            *("", *aligned(functions), "", *aligned(lines)),
            *(f"note: {text}" for text in profile.notes),
        ]
    )


def _where(row: Row) -> str:
    return f"{Path(row['file']).name}:{row['line']}" if row["file"] else _NO_LINE
