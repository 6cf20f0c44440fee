"""Branches and loops that a tensor decides, in compiled code.

A loop is a procedure that calls itself in tail position: a named `let`, and so `do`, `while` and
`for`. Inside a traced branch such a call ends the branch, with the next turn's arguments as its
outcome. The `if` then runs the remaining turns as one JAX loop.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import limits, places
from eshkol_lang.data import Scalar, Tensor, Values
from eshkol_lang.effects.tensor_ops import as_op, repeated
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.branching import Ratio
from eshkol_lang.evaluator.machine import Frame, Step
from eshkol_lang.evaluator.procedures import Closure
from eshkol_lang.graph.recorder import current_recorder, is_recording
from eshkol_lang.tensors import dtypes, failures, tagged
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes, patterns, regions
from eshkol_lang.transforms.regions import FAILURE, RETURN, Outcome, Region

Loops = Sequence[Closure]
"""The procedures whose text encloses a form, innermost first."""

UNROLLED_TURNS = 16
"""A loop with a known count of more turns is rolled up, even if no tensor decides it."""

_STEPS_PER_TURN = 9  # About what the looking below takes.
_MAX_UNROLLED = 64
_MAX_RECORDED_CALLS = 100_000
_MAX_KEPT_BYTES = 2**30


def can_stage() -> bool:
    return places.is_staging() and current_handler() is execute


def branch(
    test: Any,
    then: Callable[[Frame], Step],
    otherwise: Callable[[Frame], Step],
    loops: Loops,
    k: Frame,
) -> Step:
    """Return the next step of an `if` whose test is a traced array."""
    if not can_stage():
        raise places.stop(
            "a branch depends on a tensor's values or a free size in",
            "choose element by element with where",
        )
    first = Region(lambda _, k: then(k), loops)
    second = Region(lambda _, k: otherwise(k), loops)
    return _go_on(regions.perform(regions.choose(test, first, second)), loops, k)


def recur(procedure: Any, arguments: Sequence[Any], loops: Callable[[], Loops], k: Frame) -> Step:
    """Return the next step of a call that a procedure makes of itself, while there is a trace."""
    if procedure in (regions.loops_ending(k) or ()):
        return machine.give(regions.Ended(regions.ending(procedure, Values(tuple(arguments)))), k)
    limits.spend_steps(_STEPS_PER_TURN)
    if checker := places.inspector.get():
        checker.turned()
    if is_recording() and current_recorder().call_count > _MAX_RECORDED_CALLS:
        raise places.stop(
            f"a loop has not ended after {_MAX_RECORDED_CALLS:,} ops in",
            "a loop that no input ends is unrolled: if it does end, write it as a scan",
        )
    if type(procedure) is Closure and not procedure.unrolls and can_stage():
        turns, enclosing = _turns(procedure, arguments), loops()
        if turns is not None and turns > UNROLLED_TURNS and procedure in enclosing:
            start = regions.ending(procedure, Values(tuple(arguments)))
            try:
                loop = _Loop(procedure, start, enclosing)
                if loop.is_worth_rolling():
                    return _go_on(regions.perform(loop.scan(turns)), enclosing, k)
            except places.TraceStopped:
                pass
            procedure.unrolls = True
    return machine.apply(procedure, arguments, k)


def _turns(procedure: Closure, arguments: Sequence[Any]) -> int | None:
    count = procedure.code.count_turns
    fits = len(arguments) == procedure.code.plain_count
    return count([procedure.env, *arguments]) if count and fits else None


def _go_on(ends: Outcome, loops: Loops, k: Frame) -> Step:
    """Run the loops that `ends` may continue, but leave to an enclosing region those it runs."""
    outer = regions.loops_ending(k)
    for procedure in loops:
        if procedure in ends and procedure not in (outer or ()) and len(ends) > 1:
            ends = _finish(procedure, ends, loops)
    if not ends:
        raise places.stop("every path fails, or loops for ever, in")
    if len(ends) > 1 or any(end in (outer or ()) for end in ends):
        return machine.give(regions.Ended(ends), k)
    ((end, outcome),) = ends.items()
    if end is RETURN:
        return machine.give(outcome.items[1], k)
    if outcome.items[0] is not True:  # The other paths fail, and then it must not go on.
        return _go_on(_finish(end, ends, loops), loops, k)
    return end.enter(outcome.items[1].items, k)


def _finish(procedure: Closure, ends: Outcome, loops: Loops) -> Outcome:
    """Return the ways in which `ends` can end once the loop `procedure` has run out."""
    turns = _turns(procedure, ends[procedure].items[1].items)
    try:
        loop = _Loop(procedure, ends, loops)
        return regions.perform(loop.run(turns))
    except places.TraceStopped as reason:
        # A turn may need its counter or its list as plain values, and those may end the loop.
        for _ in range(min(turns or _MAX_UNROLLED, _MAX_UNROLLED)):
            before = ends[procedure].items[1]
            ends = _one_turn(procedure, ends, loops)
            if procedure not in ends:
                return ends
            if not _advances(before, ends[procedure].items[1]):
                break
        raise reason from None


def _one_turn(procedure: Closure, ends: Outcome, loops: Loops) -> Outcome:
    going, arguments = ends[procedure].items
    others = regions.Ended({end: value for end, value in ends.items() if end is not procedure})
    turn = Region(lambda _, k: procedure.enter(arguments.items, k), _from(procedure, loops))
    idle = Region(lambda _, k: machine.give(others, k))
    return regions.perform(regions.choose(regions.array_of(going), turn, idle))


def _advances(before: Values, after: Values) -> bool:
    pairs = zip(before.items, after.items, strict=False)
    return any(old is not new and not isinstance(new, Tensor | Scalar) for old, new in pairs)


def _from(procedure: Closure, loops: Loops) -> Loops:
    return loops[loops.index(procedure) :]


class _Loop:
    """One turn, traced again until what it gives fits what it was given."""

    def __init__(self, procedure: Closure, start: Outcome, loops: Loops) -> None:
        def turn(state: Outcome, k: Frame) -> Step:
            return procedure.enter(regions.perform(state)[procedure].items[1].items, k)

        self.procedure, self.pattern = procedure, start
        while True:
            self.turn = Region(turn, _from(procedure, loops), self.pattern)
            wider = regions.unify(self.pattern, self.turn.pattern)
            if all(part is self.pattern.get(key) for key, part in wider.items()):
                break
            self.pattern = wider
        self.start = as_op("loop", lambda: regions.take(self.pattern, start))

    def is_worth_rolling(self) -> bool:
        """Not if it is all constants, nor if any exact number but its counter would be traced."""
        slots = [
            slot
            for key, part in self.pattern.items()
            for slot in (patterns.slots(part) if key is not FAILURE else ())
        ]
        exact = [
            slot
            for slot in slots
            if slot.kind is Ratio or (slot.kind is Scalar and dtypes.is_integer(slot.type.dtype))
        ]
        is_traced = not all(map(is_constant, [*self.turn.jaxpr.consts, *self.turn.captured]))
        return len(exact) == 1 and (is_traced or any(slot.kind is Tensor for slot in slots))

    def _is_going(self, arrays: list[Any]) -> Any:
        state = regions.fill(self.pattern, arrays)
        going = regions.array_of(state[self.procedure].items[0])
        return (
            going & (regions.array_of(state[FAILURE].items[0]) == 0) if FAILURE in state else going
        )

    def _next(self, arrays: list[Any]) -> list[Any]:
        return regions.take(self.pattern, self.turn.run(arrays))

    def _outcome(self, arrays: list[Any]) -> Outcome:
        state = regions.fill(self.pattern, arrays)
        return {key: value for key, value in state.items() if key is not self.procedure}

    def run(self, turns: int | None) -> Outcome:
        """Only a `scan` has a gradient, but it takes all its turns, and keeps a state for each."""
        active = modes.current()
        states = 2 * math.isqrt(turns or 0) if tagged.owners() else turns or 0
        kept = states * sum(math.prod(x.shape) * x.dtype.itemsize + 8 for x in self.start)
        if turns and active & {"reverse", "unknown"} and kept <= _MAX_KEPT_BYTES:
            return self.scan(turns)
        if "reverse" in active:
            count = "too great a count" if turns else "no known count"
            raise places.stop(
                f"the gradient of a loop with {count} is taken in",
                "bound a named let, do or while with :max-steps",
            )
        # After a failure its state means nothing, and it might never end.
        is_sound = failures.none_so_far()
        return self._outcome(
            jax.lax.while_loop(lambda xs: is_sound & self._is_going(xs), self._next, self.start)
        )

    def scan(self, turns: int) -> Outcome:
        def step(arrays: list[Any]) -> list[Any]:
            return jax.lax.cond(self._is_going(arrays), partial(self._next), list, arrays)

        arrays = repeated(step, self.start, turns)
        message = "this loop went on past the count that its first test gave"
        failures.require(~self._is_going(arrays), jnp.zeros((), int), "loop", message)
        return self._outcome(arrays)
