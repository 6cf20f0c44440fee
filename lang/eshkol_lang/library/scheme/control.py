"""Procedures that work on the continuation: `call/cc`, multiple values and exceptions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from eshkol_lang.data import List, Values, make_list
from eshkol_lang.errors import EshkolError, counted, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Procedure, Step, push
from eshkol_lang.evaluator.procedures import Closure, Control, Library, Primitive
from eshkol_lang.library.scheme import checks
from eshkol_lang.syntax.writer import display, in_message, mention
from eshkol_lang.transforms import recorded_flow

library = Library()


@library.define("procedure?")
def _is_procedure(value: Any) -> bool:
    """Whether `value` can be called."""
    return isinstance(value, Procedure)


def _arity(procedure: Procedure) -> tuple[int, float]:
    """Return the fewest and the most arguments that `procedure` takes, as far as is known."""
    if isinstance(procedure, Closure):
        code = procedure.code
        least, is_open = len(code.required), code.has_rest or code.keywords
        return least, math.inf if is_open else least + len(code.optional)
    primitive = procedure.primitive if isinstance(procedure, Control) else procedure
    return (primitive.least, primitive.most) if type(primitive) is Primitive else (0, math.inf)


@library.define("procedure-arity")
def _procedure_arity(procedure: Procedure) -> int:
    """The number of arguments that `procedure` requires."""
    return _arity(procedure)[0]


@library.control("apply")
def _apply(k: Frame, procedure: Procedure, first: Any, *rest: Any) -> Step:
    """The result of `procedure` on the arguments, of which the last is a list of further ones."""
    *leading, last = first, *rest
    if not isinstance(last, List):
        raise EshkolError("wrong-type", f"apply needs a list last, got {mention(last)}")
    return procedure.enter([*leading, *last], k)


@library.control("%dispatch")
def _dispatch(k: Frame, clauses: Any, arguments: Any) -> Step:
    """Call the first clause of a `case-lambda` that takes as many arguments."""
    given = list(arguments)
    for clause in clauses:
        least, most = _arity(clause)
        if least <= len(given) <= most:
            return clause.enter(given, k)
    message = f"no clause of this case-lambda takes {counted(len(given), 'argument')}"
    raise EshkolError("arity", message)


@library.control("call/cc", "call-with-current-continuation")
def _call_cc(k: Frame, procedure: Procedure) -> Step:
    """The result of `procedure` on the continuation: a procedure that returns from this call."""
    continuation = machine.Continuation(k)
    return procedure.enter([continuation], continuation.k)


@library.define("values")
def _values(*items: Any) -> Any:
    """All of `items` as results, for `let-values` or `call-with-values`."""
    return items[0] if len(items) == 1 else Values(items)


@library.define("void")
def _void(*ignored: Any) -> None:
    """The unspecified value."""


def _spread(result: Any) -> Sequence[Any]:
    return result.items if isinstance(result, Values) else (result,)


def counted_values(result: Any, least: int, most: float) -> Sequence[Any]:
    """Return the values in `result`, if there are as many as there are names for."""
    if not least <= len(values := _spread(result)) <= most:
        wanted = "at least " * (most > least) + counted(least, "value")
        raise EshkolError("arity", f"this form has names for {wanted}, but got {len(values)}")
    return values


@library.control("%receive")
def _receive(k: Frame, result: Any, consumer: Any) -> Step:
    return consumer.enter(counted_values(result, *_arity(consumer)), k)


@library.control("call-with-values")
def _call_with_values(k: Frame, producer: Procedure, consumer: Procedure) -> Step:
    """The result of `consumer` on the values that `producer` returns."""

    def consume(result: Any, frame: Frame) -> Step:
        return consumer.enter(_spread(result), frame[PARENT])

    return producer.enter((), push(k, consume))


def _give_held(_: Any, frame: Frame) -> Step:
    return machine.give(frame[DATA], frame[PARENT])


@library.control("dynamic-wind")
def dynamic_wind(k: Frame, before: Procedure, thunk: Procedure, after: Procedure) -> Step:
    """The result of `thunk`. `before` runs whenever control enters it, `after` when it leaves."""

    def leave(result: Any, frame: Frame) -> Step:
        return after.enter((), push(frame[PARENT], _give_held, result))

    def enter(_: Any, frame: Frame) -> Step:
        return machine.enter_under(thunk, push(frame[PARENT], leave, machine.Wind(before, after)))

    return before.enter((), push(k, enter))


class ProgramError(EshkolError):
    """What `error` raises."""

    def __init__(self, reason: Any, irritants: tuple[Any, ...]) -> None:
        super().__init__("error", " ".join([display(reason), *map(in_message, irritants)]))
        self.reason = reason
        self.irritants = irritants


@library.control("with-exception-handler")
def _with_exception_handler(k: Frame, handler: Procedure, thunk: Procedure) -> Step:
    """The result of `thunk`, during which `handler` is called on anything that is raised."""

    def handled(k: Frame) -> Step:
        return machine.enter_under(thunk, push(k, machine.pass_on, machine.Catch(handler)))

    if (check := recorded_flow.watch_for_failures()) is None:
        return handled(k)
    steps = Primitive("enter", lambda: None), Control("guarded", handled), Primitive("leave", check)
    return dynamic_wind(k, *steps)


def _as_error(condition: Any) -> EshkolError:
    return condition if isinstance(condition, EshkolError) else machine.Raised(condition)


@library.control("raise")
def _raise(k: Frame, condition: Any) -> Step:
    """Give `condition`, which may be any value, to the nearest handler, and never return."""
    return machine.signal(_as_error(condition), k, continuable=False)


@library.control("raise-continuable")
def _raise_continuable(k: Frame, condition: Any) -> Step:
    """The result of the nearest handler on `condition`."""
    return machine.signal(_as_error(condition), k, continuable=True)


@library.define("%site")
def _site() -> Any:
    return site.span


@library.control("%raise-again")
def _raise_again(k: Frame, condition: Any, origin: Any) -> Step:
    """Pass on what a `guard` declined, so that it is reported where it was first raised."""
    site.span = origin
    return _raise_continuable(k, condition)


@library.define("error")
def _error(reason: Any, *irritants: Any) -> None:
    """Raise an error object with the message `reason`, about the values `irritants`."""
    raise ProgramError(reason, irritants)


@library.define("error-object?", "error?")
def _is_error(value: Any) -> bool:
    """Whether `value` was raised by `error`, or by a built-in procedure."""
    return isinstance(value, EshkolError)


@library.define("file-error?")
def _is_file_error(value: Any) -> bool:
    """Whether `value` was raised because a file could not be used."""
    return isinstance(value, EshkolError) and value.code == "file"


@library.define("read-error?")
def _is_read_error(value: Any) -> bool:
    """Whether `value` was raised because `read` met text that is no datum."""
    return isinstance(value, EshkolError) and value.code == "read"


@library.define("error-object-message")
def _error_message(error: Any) -> Any:
    """The message of an error object."""
    checks.expect("error-object-message", "an error object", EshkolError, error)
    return error.reason if isinstance(error, ProgramError) else error.message


@library.define("error-object-irritants")
def _error_irritants(error: Any) -> Any:
    """A list of the values that `error` was given after its message."""
    checks.expect("error-object-irritants", "an error object", EshkolError, error)
    return make_list(error.irritants if isinstance(error, ProgramError) else ())
