"""Promises: values that are computed when first forced, and then remembered."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Pair
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library.scheme import checks
from eshkol_lang.places import Clock, Place

library = Library()


class Promise(Place):
    """`state` pairs true with the value, or false with a thunk that gives another promise.

    That promise comes to share the state, so a chain of any length is forced in constant space.
    """

    __slots__ = ("born", "state")

    def __init__(self, is_ready: bool, content: Any) -> None:
        self.state = Pair(is_ready, content)
        self.born = Clock.now

    def __str__(self) -> str:
        return "#<promise>"

    def contents(self) -> Sequence[Any]:
        return (self.state,)

    def restore(self, contents: Sequence[Any]) -> None:
        (self.state,) = contents


@library.define("%promise")
def _promise(is_ready: Any, content: Any) -> Promise:
    return Promise(is_ready, content)


@library.define("make-promise")
def _make_promise(value: Any) -> Promise:
    """A promise that is already `value`, or `value` itself if that is a promise."""
    return value if isinstance(value, Promise) else Promise(True, value)


@library.define("promise?")
def _is_promise(value: Any) -> bool:
    """Whether `value` is a promise."""
    return isinstance(value, Promise)


@library.control("force")
def _force(k: Frame, promise: Any) -> Step:
    """The value of `promise`, which is computed at most once. Anything else is its own value."""
    if not isinstance(promise, Promise):
        return machine.give(promise, k)
    if promise.state.car:
        return machine.give(promise.state.cdr, k)
    return promise.state.cdr.enter((), machine.push(k, _settle, promise))


def _settle(result: Any, frame: Frame) -> Step:
    state = frame[DATA].state
    successor = checks.expect("delay-force", "a promise", Promise, result)
    if not state.car:  # Its thunk may have forced it meanwhile, and the first value stands.
        places.before_write(state, "force")
        places.before_write(successor, "force")
        state.restore(successor.state.contents())
        successor.state = state
    return _force(frame[PARENT], frame[DATA])
