"""The process around a program: its clocks, its environment and its end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Pair, Symbol, make_list
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.libraries import FEATURES
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step
from eshkol_lang.evaluator.procedures import Control, Library, Primitive
from eshkol_lang.evaluator.scope import Contextual, Module, Restricted
from eshkol_lang.library.scheme.checks import documented, restricted
from eshkol_lang.library.scheme.port_kinds import attempt

library = Library()


def _clock(name: str, read: Callable[[], float], doc: str) -> None:
    library.define(name)(documented(lambda: attempt(name, read), doc))


_clock("current-second", time.time, "The seconds since 1970.")
_clock("current-time", time.time, "The seconds since 1970.")
_clock("current-seconds", lambda: int(time.time()), "The whole seconds since 1970.")
_clock("current-time-ms", lambda: time.time() * 1e3, "The milliseconds since 1970.")
_clock("current-time-us", lambda: time.time() * 1e6, "The microseconds since 1970.")
_clock("current-time-ns", time.time_ns, "The nanoseconds since 1970.")
_clock("current-jiffy", time.perf_counter_ns, "The nanoseconds on a clock that never goes back.")


@library.define("jiffies-per-second")
def _jiffies_per_second() -> int:
    """The number of ticks of `current-jiffy` in a second."""
    return 10**9


@library.define("features")
def _features() -> Any:
    """A list of the features that `cond-expand` finds."""
    return make_list(map(Symbol, FEATURES))


@restricted(library, "get-environment-variable", "getenv")
def _variable(name: str) -> Any:
    """The value of an environment variable, or `#f`."""
    return attempt("reading the environment", lambda: os.environ.get(name, False))


@restricted(library, "get-environment-variables")
def _variables() -> Any:
    """A list of a `(name . value)` pair for each environment variable."""
    variables = attempt("reading the environment", os.environ.items)
    return make_list(Pair(name, value) for name, value in variables)


def _command_line_of(module: Module) -> Primitive:
    def command_line() -> Any:
        """A list of the name of the program's file."""
        return make_list([module.source.name])

    return Primitive("command-line", command_line)


library["command-line"] = Restricted("files", Contextual(_command_line_of))


@restricted(library, "emergency-exit")
def _exit_now(status: int | bool = True) -> Any:
    """End the program at once with `status`: an integer, `#t` for 0 or `#f` for 1."""
    places.before_effect("exit")
    raise SystemExit(int(not status) if isinstance(status, bool) else status % 256)


@restricted(library, "exit", kind=Control)
def _exit(k: Frame, status: int | bool = True) -> Step:
    """End the program as `emergency-exit` does, after leaving each `dynamic-wind`."""
    places.before_effect("exit")
    wind = next((each for each in machine.frames(k) if isinstance(each[DATA], machine.Wind)), None)
    if wind is None:
        return _exit_now(status)
    go_on = machine.push(wind[PARENT], lambda _, frame: _exit(frame[PARENT], status))
    return wind[DATA].after.enter((), go_on)
