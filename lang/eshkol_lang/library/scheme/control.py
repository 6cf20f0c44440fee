"""Procedures that work on the continuation: `call/cc`, multiple values, exceptions and `eval`."""

from __future__ import annotations

from typing import Any

from eshkol_lang.data import List, Values, make_list
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step, push
from eshkol_lang.evaluator.modules import run_forms
from eshkol_lang.evaluator.procedures import Control, Library
from eshkol_lang.evaluator.scope import Contextual, Module
from eshkol_lang.syntax.forms import to_form
from eshkol_lang.syntax.writer import display, mention, write

library = Library()


@library.define("procedure?")
def _is_procedure(value: Any) -> bool:
    return isinstance(value, Procedure)


@library.control("apply")
def _apply(k: Frame, procedure: Procedure, first: Any, *rest: Any) -> Step:
    *leading, last = first, *rest
    if not isinstance(last, List):
        raise EshkolError("wrong-type", f"apply needs a list last, got {mention(last)}")
    return procedure.enter([*leading, *last], k)


@library.control("call/cc", "call-with-current-continuation")
def _call_cc(k: Frame, procedure: Procedure) -> Step:
    return procedure.enter([machine.Continuation(k)], k)


@library.define("values")
def _values(*items: Any) -> Any:
    return items[0] if len(items) == 1 else Values(items)


@library.control("call-with-values")
def _call_with_values(k: Frame, producer: Procedure, consumer: Procedure) -> Step:
    def consume(result: Any, frame: Frame) -> Step:
        return consumer.enter(result.items if isinstance(result, Values) else [result], k)

    return producer.enter((), push(k, consume))


@library.control("dynamic-wind")
def _dynamic_wind(k: Frame, before: Procedure, thunk: Procedure, after: Procedure) -> Step:
    def leave(result: Any, frame: Frame) -> Step:
        return after.enter((), push(frame[PARENT], lambda _, f: machine.give(result, f[PARENT])))

    def enter(_: Any, frame: Frame) -> Step:
        return thunk.enter((), push(frame[PARENT], leave, machine.Wind(before, after)))

    return before.enter((), push(k, enter))


class ProgramError(EshkolError):
    """What `error` raises."""

    def __init__(self, reason: Any, irritants: tuple[Any, ...]) -> None:
        super().__init__("error", " ".join([display(reason), *map(write, irritants)]))
        self.reason = reason
        self.irritants = irritants


@library.control("with-exception-handler")
def _with_exception_handler(k: Frame, handler: Procedure, thunk: Procedure) -> Step:
    return thunk.enter((), push(k, machine.pass_on, machine.Catch(handler)))


def _as_error(condition: Any) -> EshkolError:
    return condition if isinstance(condition, EshkolError) else machine.Raised(condition)


@library.control("raise")
def _raise(k: Frame, condition: Any) -> Step:
    return machine.signal(_as_error(condition), k, continuable=False)


@library.control("raise-continuable")
def _raise_continuable(k: Frame, condition: Any) -> Step:
    return machine.signal(_as_error(condition), k, continuable=True)


@library.define("error")
def _error(reason: Any, *irritants: Any) -> None:
    raise ProgramError(reason, irritants)


@library.define("error-object?", "error?")
def _is_error(value: Any) -> bool:
    return isinstance(value, EshkolError)


@library.define("error-object-message")
def _error_message(error: EshkolError) -> Any:
    return error.reason if isinstance(error, ProgramError) else error.message


@library.define("error-object-irritants")
def _error_irritants(error: EshkolError) -> Any:
    return make_list(error.irritants if isinstance(error, ProgramError) else ())


def _eval_in(module: Module) -> Control:
    def eval_(k: Frame, datum: Any) -> Step:
        """Run `datum` as a form of the module that names `eval`, with that module's authority."""
        return run_forms([to_form(datum, site.span)], module, k)

    return Control("eval", eval_)


library["eval"] = Contextual(_eval_in)
