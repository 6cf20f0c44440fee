"""The checker runs a program's own code with abstract tensors, and keeps going after an error.

Top-level forms run as they stand. Then each function is tried on the most general arguments that
its signature allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

from eshkol_lang import limits, ops, places
from eshkol_lang.checking import rows
from eshkol_lang.checking.calls import Calls, Withheld
from eshkol_lang.checking.equations import Equations
from eshkol_lang.checking.findings import Findings
from eshkol_lang.checking.functions import Functions
from eshkol_lang.checking.instrumenting import instrumented
from eshkol_lang.checking.paths import DeadEnd, Paths, undone
from eshkol_lang.checking.values import unknown
from eshkol_lang.data import Tensor, Unknown
from eshkol_lang.effects import stack
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.compiler import evaluate
from eshkol_lang.evaluator.expander import XLA_MODULE
from eshkol_lang.evaluator.hoisting import defined_name
from eshkol_lang.evaluator.machine import Frame, Step
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Lambda
from eshkol_lang.evaluator.scope import UNSET, Cell, Module
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import Recorder
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.signatures.bindings import Violation
from eshkol_lang.syntax.forms import Form, starts_with
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import Call, handling
from eshkol_lang.tensors.sizes import Dim

MOST_STEPS = 200_000
"""The calls that one top-level form or one function may make."""
_TURN = 0.1  # A turn of the library's own loops is this much cheaper than a step.

# These are wrong whatever the values. Any other may come from a path that is never taken.
_STATIC = {
    *("shape-mismatch", "dtype-mismatch", "undefined", "arity", "no-such-field", "syntax"),
    *("moved", "unhandled-effect"),
}
_RAISED = "error", "raised"
_BEYOND = {"untraceable", "unsupported", "continuation", "recursion"}


class _OutOfSteps(Exception):
    pass


class _Ops(Recorder):
    """It keeps no graph, and computes only what can be a size or a test."""

    def __init__(self, equations: Equations) -> None:
        super().__init__(Graph())
        self.equations = equations
        self.equalities: dict[Abstract, tuple[Dim, Dim]] = {}

    def __call__(self, call: Call) -> Any:
        call = self.equations.applied_to(call)
        type_ = call.result_type()
        if self.equations.needed or self.equations.stretched:
            self.equations.settle(call.error("", "").label)
        if (
            isinstance(type_, TensorType)
            and dtypes.is_inexact(type_.dtype)
            and call.op is not ops.cast
        ):
            return Abstract(type_.dtype, type_.shape)
        self.call_count = 0
        result = super().__call__(call)
        self.equations.needed.clear()
        self.equations.stretched.clear()
        if call.op is ops.equal and all(
            getattr(x, "content", None) is not None for _, x in call.tensors()
        ):
            with suppress(ValueError):
                self.equalities[result] = tuple(x.content.item() for _, x in call.tensors())
        return result

    def add(self, call: Call, result: Any) -> Any:
        return result


class Checker:
    """`codes` has each function that is checked, and whether it has an `if`.

    A check that `is_brief` gives up on a long form or function ten times sooner.
    """

    def __init__(self, interpreter: Interpreter, *, is_brief: bool = False) -> None:
        interpreter.inspector = self
        self._most_steps = MOST_STEPS // 10 if is_brief else MOST_STEPS
        self.findings = Findings()
        self.equations = Equations(self.findings)
        self.calls, self.paths, self.trials = Calls(self), Paths(self), Functions(self)
        self.codes: dict[Lambda, bool] = {}
        self.assigned: set[Cell] = set()
        self.modules: dict[Module, None] = {}
        self.steps, self._limit = 0.0, math.inf
        self._ops = _Ops(self.equations)
        self._lacks_names = False
        self._differentiations: list[tuple[int, set[Tensor]]] = []
        self.annotated, self.declared = self.trials.annotated, self.trials.declared
        self.try_blindly = self.trials.try_blindly

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as contexts:
            contexts.callback(places.inspector.reset, places.inspector.set(self))
            for context in (
                undone(),
                handling(self._ops),
                self.equations.listening(),
                stack.using(None),
                stack.listening(lambda operation: rows.note_operation(self.findings, operation)),
            ):
                contexts.enter_context(context)
            yield

    def top_level(self, form: Form, module: Module, expand: Callable[[], Node]) -> Any:
        """Return the value of one of a module's forms."""
        self.modules.setdefault(module)
        try:
            node = instrumented(expand(), self)
        except EshkolError as error:
            self.findings.add("unchecked" if isinstance(error, Withheld) else "error", error)
            self._lacks_names |= not defined_name(form) and (
                error.code != "syntax" or _defines(form)
            )
            value: Any = Unknown()
        else:
            value = self.run(lambda k: evaluate(node, k))
        if isinstance(value, Unknown) and (name := defined_name(form)):
            module.declare(name.name).value = value
        return value

    def run(self, start: Callable[[Frame], Step], steps: int | None = None) -> Any:
        """Return what `start` comes to, or something unknown if it fails or takes too long."""
        span, limit, journal = site.span, self._limit, dict[places.Place, Sequence[Any]]()
        steps = steps or self._most_steps
        self._limit = self.steps + steps
        counting = limits.counting_steps(afresh=True) if limits.steps.get() else nullcontext()
        try:
            with places.tracing(None, journal=journal), self.calls.beyond(None), counting:
                return machine.run(start)
        except limits.Exceeded as excess:  # Checking takes more steps than running does.
            self.findings.add("unchecked" if excess.limit is limits.STEPS else "error", excess)
        except EshkolError as error:
            with suppress(DeadEnd):
                return self.judge(error)
        except (_OutOfSteps, RecursionError):
            self.findings.skip(f"what this does after {steps:,} calls", span)
        except DeadEnd:
            pass
        finally:
            self._limit = limit
            self.equations.settle()
        self.paths.forget(journal, Unknown())
        return Unknown()

    def step(self, cost: float = 1) -> None:
        self.steps += cost
        if self.steps > self._limit:
            raise _OutOfSteps

    def turned(self) -> None:
        self.step(_TURN)

    def read(self, cell: Cell, span: Span | None) -> Any:
        if cell.value is not UNSET:
            if (root := self.trials.root) and not root.is_model and cell in self.assigned:
                return unknown(f"{cell.name} is a variable that set! changes")
            return cell.value
        if self.calls.current.is_guarded:
            raise cell.module.interpreter.undefined(cell, span)
        if not self._lacks_names:
            self.findings.add("error", cell.module.interpreter.undefined(cell, span))
        return Unknown()

    def is_beyond_check(self, error: EshkolError) -> bool:
        return error.code in _BEYOND

    def judge(self, error: EshkolError) -> Unknown:
        """Report an error if it is definite, and return what stands for the failed call's value."""
        root = self.trials.root
        self.equations.needed.clear()
        if isinstance(error, Withheld):
            return Unknown(error)
        if self.is_beyond_check(error):
            self.findings.add("unchecked", error)
        elif error.code == "unhandled-effect" and root and not root.is_model:
            return unknown("its handler gives the value of this operation")
        elif error.code in _STATIC or isinstance(error, Violation) or self._is_certain(error):
            self.equations.explain(error)
            self.findings.add("error", error)
        elif error.code in (*_RAISED, "loop"):
            raise DeadEnd
        else:
            self.findings.skip(f"on some path, {error.message}", error.span)
        return Unknown()

    def _is_certain(self, error: EshkolError) -> bool:
        """A function that tests nothing and itself raises an error is meant to."""
        if self.paths.depth or self.paths.has_doubts:
            return False
        if (root := self.trials.root) is None:
            return True
        is_own = bool(error.span and root.code.span and root.code.span.encloses(error.span))
        is_meant = error.code in _RAISED and is_own and not self.codes[root.code]
        return (root.is_model or root.is_typed) and not is_meant

    def blocked_by(self, value: Unknown) -> Unknown:
        """List why a tensor op, a call or a result could not be checked."""
        root = self.trials.root
        if value.cause and not (root and root.is_quiet):
            self.findings.add("unchecked", value.cause)
        return value

    def perform(self, effect: str) -> None:
        rows.note(self.findings, effect)

    def warn(self, problem: EshkolError) -> None:
        self.findings.add("warning", problem)

    def suppose(self, truth: Any, message: str) -> None:
        """Take a `:where` that is not decided to hold."""
        if (equality := self._ops.equalities.get(truth)) is not None:
            self.equations.needed.append(equality)
        elif not self.trials.is_assuming:
            self.findings.skip(message)

    def withheld(self, action: str) -> EshkolError:
        error = Withheld("unchecked", f"what {action} gives", span=site.span)
        if not self.calls.current.is_trusted:
            self.calls.current.taint = Unknown(error)
        return error

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        with places.tracing(None, journal={}) as trace:
            self._differentiations.append((trace.start, set()))
            try:
                yield
            finally:
                self._differentiations.pop()

    def lend(self, values: Sequence[Any]) -> None:
        """These are the caller's, though the differentiated function gets copies."""
        for _, lent in self._differentiations[-1:]:
            lent.update(each for each in values if isinstance(each, Tensor))

    def written(self, place: places.Place, action: str) -> None:
        if not self._differentiations or type(place) is not Tensor or action == places.MERGE:
            return
        start, lent = self._differentiations[-1]
        if place.born < start or (place in lent and action != places.MOVE):
            problem = EshkolError(
                "not-owned",
                f"{action} changes a tensor that the differentiated function does not own",
                hint="change a tensor-copy of it, or take it as a parameter of the type Owned",
            )
            sources = (each.source for each in self.modules if XLA_MODULE in each.required)
            is_enforced = site.span is not None and site.span.source in sources
            self.findings.add("error" if is_enforced else "warning", problem)


def _defines(form: Form) -> bool:
    return any(
        starts_with(form, f"define-{what}")
        for what in ("syntax", "macro", "type", "effect", "handler", "values", "record-type")
    )
