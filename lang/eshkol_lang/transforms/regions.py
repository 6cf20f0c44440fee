"""A region: code that is traced once, to run under a condition, in a loop, or again.

What a region does is its `Outcome`. Its writes to older places are undone after the trace and
become part of the outcome, so that they happen only if, and as often as, the region really runs.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from eshkol_lang import places
from eshkol_lang.data import Scalar, Tensor, Values
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, Frame, Procedure, Step
from eshkol_lang.tensors import failures, tagged
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.transforms import patterns
from eshkol_lang.transforms.patterns import ABSENT

MAX_NESTING = 16

RETURN, FAILURE = "return", "failure"

Outcome = dict[Any, Any]
"""For each key, `Values`, or else a pattern of them:

`RETURN`, or a loop's procedure: whether the region ends that way, and its value or arguments.
A place: what the place holds afterwards.
`FAILURE`: the code and the witness of the first failure.
"""

_nesting: ContextVar[int] = ContextVar("nesting", default=0)


def ending(end: Any, payload: Any) -> Outcome:
    return {end: Values((True, payload))}


def _is_end(key: Any) -> bool:
    return key is RETURN or isinstance(key, Procedure)


def _entry(outcome: Outcome, key: Any) -> Any:
    """Return what an outcome says of `key`, also by leaving it out."""
    if key in outcome:
        return outcome[key]
    if isinstance(key, places.Place):
        return Values(tuple(key.contents()))
    return Values((0, 0) if key is FAILURE else (False, ABSENT))


def unify(first: Outcome, second: Outcome) -> Outcome:
    return {key: patterns.unify(_entry(first, key), _entry(second, key)) for key in first | second}


def take(pattern: Outcome, outcome: Outcome) -> list[Any]:
    return [x for key, part in pattern.items() for x in patterns.take(part, _entry(outcome, key))]


def fill(pattern: Outcome, arrays: Sequence[Any]) -> Outcome:
    supply = iter(arrays)
    return {key: patterns.fill(part, supply) for key, part in pattern.items()}


def perform(outcome: Outcome) -> Outcome:
    """Make an outcome's writes, report its failure, and return the ways in which it can end."""
    written = [key for key in outcome if isinstance(key, places.Place)]
    for place in written:
        places.before_write(place, "an assignment")
    for place in written:
        place.restore(outcome[place].items)
    if FAILURE in outcome:
        failures.report(failures.Failure(*map(array_of, outcome[FAILURE].items)))
    return {key: value for key, value in outcome.items() if _is_end(key)}


def has_failed(outcome: Outcome) -> bool:
    """Return whether `outcome` is known to be a failure."""
    return FAILURE in outcome and bool(concrete(array_of(outcome[FAILURE].items[0])))


def array_of(value: Any) -> Any:
    return value.array if isinstance(value, Scalar) else jnp.asarray(value)


@dataclass(frozen=True)
class _Inside:
    """The data of a region's outermost frame. A tail call of one of `loops` ends the region."""

    loops: Collection[Procedure]


@dataclass(frozen=True)
class Ended:
    """The value that a region's outermost frame gets in place of a result."""

    ends: Outcome


def loops_ending(k: Frame) -> Collection[Procedure] | None:
    """Return the loops that end the region, if `k` is in tail position in one."""
    return k[DATA].loops if type(k[DATA]) is _Inside else None


def run_inside(start: Callable[[Frame], Step], loops: Collection[Procedure]) -> Any:
    """Return the value of a run that a tail call of one of `loops` ends with an `Ended`."""
    try:
        return machine.run(lambda k: start(machine.push(k, machine.pass_on, _Inside(loops))))
    except machine.Escape:
        raise places.stop("a continuation leaves a branch that a tensor decides in") from None


@contextmanager
def nested() -> Iterator[None]:
    if _nesting.get() == MAX_NESTING:
        raise _too_deep()
    token = _nesting.set(_nesting.get() + 1)
    try:
        yield
    finally:
        _nesting.reset(token)


class Region:
    """`start(state, k)` is the first step. It gets `given` with traced arrays in its slots."""

    def __init__(
        self,
        start: Callable[[Outcome, Frame], Step],
        loops: Collection[Procedure] = (),
        given: Outcome | None = None,
    ) -> None:
        self._start, self._loops, self._given = start, loops, given or {}
        self.pattern: Outcome = {}
        types = [slot.type for part in self._given.values() for slot in patterns.slots(part)]
        with nested():
            shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types]
            self.jaxpr, self.captured = tagged.closed_over(self._trace, shapes)

    def arrays(self, given: Sequence[Any] = ()) -> list[Any]:
        return jaxpr_as_fun(self.jaxpr)(*given, *map(jnp.asarray, self.captured))

    def run(self, arrays: Sequence[Any] = ()) -> Outcome:
        return fill(self.pattern, self.arrays(arrays))

    def _trace(self, arrays: list[Any]) -> list[Any]:
        journal: places.Journal = {}
        try:
            with places.tracing("compiled", staged=True, journal=journal) as trace:
                outcome, failure = failures.collect(lambda: self._ends(fill(self._given, arrays)))
                outcome |= {place: Values(tuple(place.contents())) for place in journal}
                outcome |= {FAILURE: Values(tuple(map(Scalar, failure)))} if failure else {}
                self.pattern = {k: patterns.pattern_of(v, trace.start) for k, v in outcome.items()}
                return take(self.pattern, outcome)
        finally:
            for place, contents in journal.items():
                place.restore(contents)

    def _ends(self, state: Outcome) -> Outcome:
        try:
            result = run_inside(lambda k: self._start(state, k), self._loops)
        except places.TraceStopped:
            raise
        except EshkolError as error:  # It is an error only if this region does run.
            if error.code == "recursion":
                raise _too_deep() from None
            failures.defer(error)
            return {}
        return dict(result.ends) if type(result) is Ended else ending(RETURN, result)


def _too_deep() -> places.TraceStopped:
    return places.stop(
        f"a recursion that a tensor ends, or branches more than {MAX_NESTING} deep, stand in",
        "make the function call itself in tail position, so that it is a loop",
    )


def choose(test: Any, first: Region, second: Region) -> Outcome:
    """Return the outcome of `first` where the traced `test` holds, and else of `second`."""
    pattern = unify(first.pattern, second.pattern)

    def chosen() -> list[Any]:
        return jax.lax.cond(
            test, lambda: take(pattern, first.run()), lambda: take(pattern, second.run())
        )

    return fill(pattern, as_op("if", chosen))


def as_one_op(name: str, compute: Callable[[], Any]) -> Any:
    """Return the arrays of JAX code that calls back into Eshkol, which may draw or assign.

    Under `reverse-mode` they are the results of one op, so the code must compile.
    """
    if not tagged.owners():
        return compute()
    layouts = []

    def start(_: Outcome, k: Frame) -> Step:
        leaves, layout = jax.tree.flatten(compute())
        layouts.append(layout)
        return machine.give(Values(tuple(map(Tensor, leaves))), k)

    try:
        region = Region(start)
    except places.TraceStopped as stopped:
        stopped.hint = f"reverse-mode compiles {name} as one op; if it cannot, use gradient outside"
        raise
    if RETURN not in (ends := perform(fill(region.pattern, as_op(name, region.arrays)))):
        raise places.stop("every path fails in")
    return jax.tree.unflatten(layouts[-1], [x.array for x in ends[RETURN].items[1].items])
