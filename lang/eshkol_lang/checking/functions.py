"""Functions held to their signatures: at each call, and on the most general arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from eshkol_lang.checking.equations import is_refutable
from eshkol_lang.checking.findings import Finding
from eshkol_lang.checking.instances import Instances
from eshkol_lang.checking.paths import undone
from eshkol_lang.checking.rows import Watcher
from eshkol_lang.checking.values import unknown
from eshkol_lang.data import Keyword, Unknown
from eshkol_lang.effects import performing, stack
from eshkol_lang.errors import site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Closure, Control, Lambda, Transformed, code_of
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.signatures.bindings import Bindings, Violation
from eshkol_lang.signatures.signature import Call
from eshkol_lang.signatures.types import ANY, FunctionOf, Subject, TensorOf
from eshkol_lang.syntax.writer import mention

if TYPE_CHECKING:
    from eshkol_lang.checking.checker import Checker

RANKS = 2, 1, 0
"""How many axes `...` is tried with."""

_BLIND_STEPS = 5_000


@dataclass
class Root:
    """The function that is being tried. It is `quiet` if real calls have checked it already."""

    name: str
    code: Lambda
    is_quiet: bool = False
    is_model: bool = False
    is_typed: bool = False


def _unwrapped(procedure: Procedure) -> Procedure:
    while isinstance(procedure, Transformed) and procedure.same_parameters:
        procedure = procedure.procedure
    return procedure


class Functions:
    """While it `is_assuming`, a signature's equations are given, and not needed."""

    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.root: Root | None = None
        self.is_assuming = False
        self._tried: set[tuple[Any, FunctionOf]] = set()
        self._declared = self._instances(Bindings(), None)

    def _instances(self, found: Bindings, rank: int | None) -> Instances:
        return Instances(found, rank, lambda effect: self.checker.perform(effect))

    def declared(self, procedure: Closure, k: Frame) -> Step:
        """Give the value of `(define name : Type)`."""
        ((name, type_),) = procedure.code.signature.parameters.items()
        value, self.is_assuming = self._declared.of(type_, name), True
        return procedure.enter([value], k)

    def filled(self, code: Lambda, given: Sequence[Any]) -> Sequence[Any]:
        """Give each unknown argument the type of its parameter, if the others settle its sizes."""
        signature, found, filled = code.signature, Bindings(), list(given)
        if not (signature and signature.is_enforced and Unknown in map(type, given)):
            return given
        types = [signature.parameters.get(name, ANY) for name in code.required]
        try:
            for type_, value in zip(types, given, strict=False):
                type_.match(value, Subject(code.name), found)
        except Violation:
            return given
        for position, (type_, value) in enumerate(zip(types, given, strict=False)):
            if isinstance(value, Unknown) and isinstance(type_, TensorOf) and not signature.outer:
                maker = self._instances(found.copy(), None)
                tensor = maker.of(type_, code.required[position])
                if not maker.has_invented and not isinstance(tensor, Unknown):
                    self.checker.blocked_by(value)
                    filled[position] = tensor
        return filled

    def annotated(self, call: Call, body: Callable[[Frame], Step], k: Frame) -> Step:
        checker, signature = self.checker, call.signature
        checker.equations.settle(are_given=self.is_assuming)
        is_root = self.is_assuming and self.root is not None and self.root.code is signature.code
        self.is_assuming, span = False, site.span
        for type_, procedure, subject in () if is_root else call.found.procedures:
            self._try_argument(call, type_, procedure, subject)
        site.span = span

        def returned(value: Any, frame: Frame) -> Step:
            return machine.give(self._result(call, value, is_root), frame[PARENT])

        k = machine.push(k, returned)
        if (row := signature.row) is None:
            return body(k)
        allowed = row.allowed(call.found)
        for effect in () if is_root else allowed:
            checker.perform(effect)
        if row.variables and not is_root:  # What it may do for any argument is checked by itself.
            return body(k)
        watcher = Watcher(
            signature.code.name,
            {},
            row=row,
            allowed={*allowed, *row.variables},
            is_enforced=signature.is_enforced,
        )
        return performing.install(watcher, Control("body", lambda k: body(k)), k)

    def _result(self, call: Call, value: Any, is_root: bool) -> Any:
        signature, equations = call.signature, self.checker.equations
        if signature.result is ANY:
            return value
        if isinstance(value, Unknown):
            self.checker.blocked_by(value)
            promised = self._instances(call.found.copy(), None).of(signature.result, "the result")
            return value if isinstance(promised, Unknown) or not signature.is_enforced else promised
        equations.settle()
        call.check_result(value)
        if is_root and (wrong := [pair for pair in equations.drained() if is_refutable(*pair)]):
            name, (found, promised) = signature.code.name, wrong[0]
            message = (
                f"{name}'s result must have {promised} where it has {found}, in {mention(value)}"
            )
            with signature.enforcing(signature.result_span):
                raise Violation("shape-mismatch", message)
        return value

    def _try_argument(self, call: Call, type_: FunctionOf, procedure: Any, subject: str) -> None:
        """Hold a procedure to the type of the parameter that it is passed as."""
        key, found = (code_of(procedure) or procedure, type_), call.found.copy()
        if key in self._tried:
            return
        maker, span = self._instances(found, None), site.span
        given = [maker.of(each, f"an argument of {subject}") for each in type_.parameters]
        row = None if type_.row is None or type_.row.variables else type_.row
        watcher = Watcher(
            subject,
            {},
            row=row,
            allowed=row.allowed(found) if row else (),
            is_enforced=call.signature.is_enforced,
        )
        self._tried.add(key)
        try:
            with self._trying(Root(subject, call.signature.code, is_quiet=True)):
                result = self._run(partial(self._start, procedure, given, is_open=False), watcher)
        finally:
            self._tried.remove(key)
        with call.signature.enforcing(span):
            type_.result.match(result, Subject(f"the result of {subject}", True), found)
            found.finish()

    @contextmanager
    def _trying(self, root: Root) -> Iterator[None]:
        checker = self.checker
        before, doubts, self.root = self.root, checker.paths.has_doubts, root
        try:
            with undone(), checker.equations.locally():
                yield
        finally:
            self.root, self.is_assuming, checker.paths.has_doubts = before, False, doubts

    def _start(self, procedure: Any, given: Sequence[Any], k: Frame, *, is_open: bool) -> Step:
        """If the call `is_open`, a rest parameter gets a list of unknown length, as none could."""
        if is_open and procedure.code.has_rest:
            frame = [procedure.env, *procedure.code.bind(given)[:-1], Unknown()]
            return procedure.code.body, frame, k
        return self.checker.calls.call(procedure, given, k, None)

    def _run(
        self, start: Callable[[Frame], Step], watcher: Watcher, steps: int | None = None
    ) -> Any:
        with stack.using(None):
            body = Control("body", lambda k: start(k))
            return self.checker.run(lambda k: performing.install(watcher, body, k), steps)

    def try_blindly(self, closure: Closure) -> None:
        """Run a procedure that a built-in one would have called on values that are not known."""
        given = [Unknown()] * len(closure.code.required)
        sides = partial(self._start, closure, given, is_open=True), partial(machine.give, None)
        machine.run(lambda k: self.checker.paths.fork(None, sides, k))

    def try_all(self, skipped: Procedure | None = None) -> None:
        """Try each function that a module defines."""
        checker, called = self.checker, set(self.checker.calls.entered)
        cells = [
            each
            for module in checker.modules
            for each in module.own.values()
            if isinstance(each, Cell)
        ]
        names = {
            _unwrapped(each.value): each.name
            for each in cells[::-1]
            if isinstance(each.value, Procedure)
        }
        for each, name in reversed(names.items()):
            if isinstance(each, Closure) and each.code in checker.codes and each is not skipped:
                self._try(each, Root(name, each.code, is_quiet=each.code in called))

    def try_model(self, forward: Closure, weights: Any) -> None:
        """Nothing but a default handles what a model performs."""
        self._try(forward, Root("forward", forward.code, is_model=True), weights)

    def _try(self, closure: Closure, root: Root, *first: Any) -> None:
        """An error is definite only if it occurs at every rank, and no guessed dtype caused it."""
        findings, runs, guesses = self.checker.findings, list[list[Finding]](), set[str]()
        earlier, watcher = findings.all, Watcher(closure.name, {})
        for rank in RANKS:
            findings.all = []
            runs.append(findings.all)
            guesses |= self._try_at(closure, root, first, rank, watcher)
            if "rank" not in guesses:
                break
        findings.all = earlier
        faults = [{each.problem.span for each in run if each.severity == "error"} for run in runs]
        for rank, run in zip(RANKS, runs, strict=False):
            for each in run:
                problem, is_error = each.problem, each.severity == "error"
                if is_error and "dtype" in guesses and problem.code == "dtype-mismatch":
                    findings.skip(f"if a variable dtype is f32, {problem.message}", problem.span)
                elif is_error and not all(faults):
                    problem.message = (
                        f"where a shape of any rank has {rank} axes, {problem.message}"
                    )
                    findings.add("unchecked" if rank == 0 else "warning", problem)
                elif rank == RANKS[0]:
                    findings.all.append(each)
        if performed := sorted(watcher.performed):
            findings.rows[root.name] = performed

    def _try_at(
        self, closure: Closure, root: Root, first: Sequence[Any], rank: int, watcher: Watcher
    ) -> set[str]:
        code, maker = closure.code, self._instances(Bindings(), rank)
        types = code.signature.parameters if code.signature else {}
        site.span = code.span

        def argument(name: str) -> Any:
            if name in types:
                return maker.of(types[name], name)
            return unknown(f"{root.name}'s {name} has no type")

        given = [*first, *map(argument, code.required[len(first) :])]
        if not root.is_model:
            given += map(argument, code.optional)
            for keyword, name in zip(code.keywords, code.keyword_names, strict=True):
                given += Keyword(keyword), argument(name)
        root.is_typed = bool(types) and not any(isinstance(each, Unknown) for each in given)
        with self._trying(root):
            self.is_assuming = code.signature is not None
            start = partial(self._start, closure, given, is_open=not root.is_model)
            self._run(start, watcher, None if types or first else _BLIND_STEPS)
        return maker.guesses
