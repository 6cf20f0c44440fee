"""Code that may or may not run: it is tried, its writes are undone, and its outcomes are joined."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import reduce
from typing import TYPE_CHECKING, Any

from eshkol_lang import places
from eshkol_lang.checking.values import join
from eshkol_lang.data import Box, Pair, Record, Tensor, Unknown, Vector
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Step
from eshkol_lang.evaluator.scope import Cell

if TYPE_CHECKING:
    from eshkol_lang.checking.checker import Checker

_MAX_DEPTH = 24


class DeadEnd(Exception):
    """The path raises an error on purpose, or ends the program."""


class Recurred(DeadEnd):
    """The path goes on with a loop whose further turns would show nothing new."""


@dataclass
class _Outcome:
    value: Any = None
    departure: Exception | None = None
    writes: dict[places.Place, Sequence[Any]] = field(default_factory=dict)
    findings: list[Any] = field(default_factory=list)
    has_looped: bool = False


@contextmanager
def undone() -> Iterator[places.Journal]:
    journal: places.Journal = {}
    try:
        with places.tracing(None, journal=journal):
            yield journal
    finally:
        for place, contents in journal.items():
            place.restore(contents)


class Paths:
    """`depth` counts the undecided tests that the present path has passed.

    What is in a `spoiled` place is not known. After a path has been dropped that may have gone on
    elsewhere, the check `has_doubts` about the values that it sees.
    """

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.depth = self.turns = 0
        self.has_doubts = False
        self.spoiled: dict[int, places.Place] = {}

    def fork(self, test: Any, sides: Sequence[Callable[[Frame], Step]], k: Frame) -> Step:
        if self.depth >= _MAX_DEPTH:
            self.checker.findings.skip(f"more than {_MAX_DEPTH} undecided tests lead here")
            return machine.give(Unknown(), k)
        first, second = outcomes = [self._tried(side, k) for side in sides]
        for outcome, other in ((first, second), (second, first)):
            # A loop's exit is judged after its later turns, since it may never be taken at once.
            self.checker.findings.all += (
                () if other.has_looped and not outcome.has_looped else outcome.findings
            )
        values = [each.value for each in outcomes if each.departure is None]
        value = reduce(join, values) if values else None
        self._write([each for each in outcomes if isinstance(each.departure, Recurred | None)])
        self.has_doubts |= any(not isinstance(each.departure, DeadEnd | None) for each in outcomes)
        if values:
            return machine.give(value, k)
        departures = [each.departure for each in outcomes if each.departure]
        raise min(departures, key=lambda each: (isinstance(each, DeadEnd), type(each) is DeadEnd))

    def _tried(self, side: Callable[[Frame], Step], k: Frame) -> _Outcome:
        checker, outcome, turns = self.checker, _Outcome(), self.turns
        earlier, checker.findings.all = checker.findings.all, outcome.findings
        self.depth += 1
        try:
            with (
                undone() as journal,
                checker.equations.locally(quietly=True),
                checker.calls.beyond(k),
            ):
                try:
                    outcome.value = machine.run(side)
                except (DeadEnd, machine.Escape, EshkolError) as departure:
                    outcome.departure = departure
                outcome.writes = {place: place.contents() for place in journal}
        except BaseException:
            earlier += outcome.findings
            raise
        finally:
            self.depth -= 1
            checker.findings.all = earlier
        outcome.has_looped = self.turns > turns
        return outcome

    def _write(self, outcomes: Sequence[_Outcome]) -> None:
        """Join before changing anything: a tensor that one path moved is whole on the other."""
        written = {place: None for each in outcomes for place in each.writes}
        joined = {
            place: _joined(place, [each.writes.get(place, place.contents()) for each in outcomes])
            for place in written
        }
        for place, contents in joined.items():
            places.before_write(place, places.MERGE)
            if contents is None:
                self.spoiled[id(place)] = place
            else:
                place.restore(contents)

    def forget(self, journal: places.Journal, value: Unknown) -> None:
        """Code that was cut short might have gone on changing these places."""
        for place, contents in journal.items():
            if isinstance(place, Box | Cell):
                place.value = join(place.value, contents[0]) if _has_tensors(place.value) else value
            elif not isinstance(place, Tensor):
                self.spoiled[id(place)] = place


def _joined(place: places.Place, versions: Sequence[Sequence[Any]]) -> Sequence[Any] | None:
    """Most kinds of place hold Python's own values, for which an abstract one cannot stand."""
    if len(versions) == 1:
        return versions[0]
    if not isinstance(place, Box | Cell | Pair | Vector | Tensor) or len({*map(len, versions)}) > 1:
        return None
    contents = [reduce(join, parts) for parts in zip(*versions, strict=True)]
    is_known = not any(isinstance(each, Unknown) for each in contents)
    return contents if is_known or isinstance(place, Box | Cell) else None


def _has_tensors(value: Any) -> bool:
    return isinstance(value, Tensor | Record)
