"""Parameters: values that `parameterize` changes for as long as its body runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Pair
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Primitive, wrong_count
from eshkol_lang.library.scheme import checks
from eshkol_lang.library.scheme.control import dynamic_wind
from eshkol_lang.places import Clock, Place

library = Library()

_UNCHANGED = Primitive("identity", lambda value: value)


class Parameter(Procedure, Place):
    """It is a place, and not a mark on the continuation, so that it holds across a barrier."""

    def __init__(self, value: Any, converter: Procedure, name: str = "a parameter") -> None:
        self.value, self.converter, self.name = value, converter, name
        self.born = Clock.now

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if arguments:
            raise wrong_count(self.name, 0, 0, len(arguments))
        return machine.give(self.value, k)

    def contents(self) -> Sequence[Any]:
        return self.value, self.converter

    def restore(self, contents: Sequence[Any]) -> None:
        self.value, self.converter = contents


@library.control("make-parameter")
def _make_parameter(k: Frame, value: Any, converter: Procedure = _UNCHANGED) -> Step:
    """A procedure that returns `value`, or what `parameterize` gives it; both pass `converter`."""

    def make(converted: Any, frame: Frame) -> Step:
        return machine.give(Parameter(converted, converter), frame[PARENT])

    return converter.enter([value], machine.push(k, make))


@library.control("%setting")
def _setting(k: Frame, parameter: Any, value: Any) -> Step:
    """Return `parameter` paired with `value` as it converts it."""

    def pair(converted: Any, frame: Frame) -> Step:
        return machine.give(Pair(parameter, converted), frame[PARENT])

    checks.expect("parameterize", "a parameter", Parameter, parameter)
    return parameter.converter.enter([value], machine.push(k, pair))


@library.control("%parameterize")
def parameterize(k: Frame, thunk: Any, *settings: Any) -> Step:
    """Call `thunk` with each parameter set to the value that it is paired with."""
    held = {setting.car: setting.cdr for setting in settings}

    def exchange() -> None:
        for parameter in held:
            places.before_write(parameter, "parameterize")
        for parameter, value in held.items():
            held[parameter], parameter.value = parameter.value, value

    swap = Primitive("parameterize", exchange)
    return dynamic_wind(k, swap, thunk, swap)
