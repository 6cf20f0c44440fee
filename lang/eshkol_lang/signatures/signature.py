"""A function's signature, and what holds a call to it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang import places
from eshkol_lang.errors import Span, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import DATA, PARENT, Frame, Step
from eshkol_lang.evaluator.procedures import Lambda, code_of
from eshkol_lang.signatures import types
from eshkol_lang.signatures.bindings import Bindings, Computed, Violation
from eshkol_lang.signatures.patterns import TensorPattern, as_binding, kind_of
from eshkol_lang.signatures.types import ANY, Row, Subject, Type
from eshkol_lang.syntax.forms import Identifier
from eshkol_lang.transforms import recorded_flow, regions


@dataclass(eq=False)
class Signature:
    """`outer` are the variables that enclosing code may have given a value, with their kinds.

    One that is not `enforced` only warns, once.
    """

    code: Lambda
    parameters: Mapping[str, Type]
    is_enforced: bool
    result: Type = ANY
    result_span: Span | None = None
    row: Row | None = None
    conditions: Sequence[Computed] = ()
    outer: Sequence[tuple[Identifier, str]] = ()
    _has_warned: bool = field(default=False, init=False)

    def tensors(self) -> dict[str, TensorPattern]:
        """Return the type of each tensor that a parameter is or holds, by its dotted name."""
        pairs = (each for name, type_ in self.parameters.items() for each in type_.tensors(name))
        return {path: pattern.plain() for path, pattern in pairs}

    def wrapped(self, name: str) -> tuple[tuple[str, ...], TensorPattern] | None:
        """Return the tensor type in one like `(Optional (List (Tensor …)))`, and its wrappers."""
        type_, wrappers = self.parameters.get(name), []
        if isinstance(type_, types.Maybe):
            type_, wrappers = type_.inner, ["Optional"]
        if isinstance(type_, types.ListOf) and type_.length is None:
            type_, wrappers = type_.item, [*wrappers, "List"]
        return (
            (tuple(wrappers), type_.pattern.plain()) if isinstance(type_, types.TensorOf) else None
        )

    def owns(self, name: str) -> bool:
        type_ = self.parameters.get(name)
        while isinstance(type_, types.Refined):
            type_ = type_.inner
        return self.is_enforced and isinstance(type_, types.Owned)

    def enter(self, *values: Any) -> Call:
        """Check the typed arguments, which are followed by the `outer` values and expressions."""
        count = len(self.parameters)
        found = Bindings(expressions=values[count + len(self.outer) :])
        for (variable, kind), value in zip(self.outer, values[count:], strict=False):
            if (known := as_binding(value)) is not None and kind_of(known) == kind:
                found.values[variable] = known, " in the enclosing code"
        owner = f"{self.code.name}'s " if self.code.name else ""
        with self.enforcing():
            for (name, type_), value in zip(self.parameters.items(), values, strict=False):
                type_.match(value, Subject(owner + name), found)
            found.finish()
            for condition in self.conditions:
                types.require(condition, self.code.name, found)
        return Call(self, found)

    @contextmanager
    def enforcing(self, span: Span | None = None) -> Iterator[None]:
        span = span or site.span
        try:
            yield
        except Violation as violation:
            violation.span = violation.span or span
            if self.is_enforced:
                raise
            if inspector := places.inspector.get():
                inspector.warn(violation)
            elif not self._has_warned:
                self._has_warned = True
                print(violation.described("warning"), file=sys.stderr)


@dataclass(frozen=True, eq=False)
class Call:
    signature: Signature
    found: Bindings

    def around(self, body: Callable[[Frame], Step], k: Frame) -> Step:
        if inspector := places.inspector.get():
            return inspector.annotated(self, body, k)
        return body(k if self._is_looping(k) else machine.push(k, _returned, self))

    def _is_looping(self, k: Frame) -> bool:
        """A tail call stays one: the result is checked for the call that began the loop."""
        while isinstance(k[DATA], Call):
            if k[DATA].signature is self.signature:
                return True
            k = k[PARENT]
        return any(code_of(each) is self.signature.code for each in regions.loops_ending(k) or ())

    def check_result(self, value: Any) -> None:
        signature, found = self.signature, self.found.copy()
        with signature.enforcing(signature.result_span):
            signature.result.match(value, Subject(f"{signature.code.name}'s result", True), found)
            found.finish()


def _returned(value: Any, frame: Frame) -> Step:
    if not isinstance(value, regions.Ended | recorded_flow.Fork):
        frame[DATA].check_result(value)
    return machine.give(value, frame[PARENT])
