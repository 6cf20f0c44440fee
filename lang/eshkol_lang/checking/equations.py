"""Equations between sizes, which the code needs and nothing proves."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from eshkol_lang.checking.findings import Findings, Severity
from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.op import Call
from eshkol_lang.tensors.sizes import Dim, Size, Variable


class Narrowing(EshkolError):
    """The code works for only some of the sizes that its signature allows."""

    def __init__(self, equation: str, label: str | None) -> None:
        hint = "if that is meant, say so in the signature, by one name or number, or with :where"
        super().__init__("fixed-size", f"this works only if {equation}", label=label, hint=hint)
        self.equation = equation


def _variables(*given: Dim) -> set[Variable]:
    return {f for size in given for f in sizes.factors_in(size) if isinstance(f, Variable)}


def _are_named(*given: Dim) -> bool:
    return all(each.name != "?" for each in _variables(*given))


class Equations:
    """One that gives a variable a value holds from then on, so a second may contradict it."""

    def __init__(self, findings: Findings) -> None:
        self.findings = findings
        self.needed: list[tuple[Dim, Dim]] = []
        self.stretched: list[tuple[Dim, Dim]] = []
        self._values: dict[Variable, Dim] = {}
        self._reasons: list[str] = []
        self._is_quiet = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = rules.stretched.set(self.stretched)
        try:
            with rules.noting(self.needed, is_kept=False):
                yield
        finally:
            rules.stretched.reset(token)

    @contextmanager
    def locally(self, *, quietly: bool = False) -> Iterator[None]:
        """What a path needs is forgotten after it. Its test may have seen to that already."""
        before = dict(self._values), list(self._reasons), self._is_quiet
        self._is_quiet |= quietly
        try:
            yield
        finally:
            self._values, self._reasons, self._is_quiet = before

    def resolved(self, setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(self.resolved, setting))
        if isinstance(setting, Size):
            return sizes.substituted(setting, self._values)
        if type(setting) is not Abstract:
            return setting
        if setting.content is not None and setting.holds_sizes:
            return literal(np.frompyfunc(self.resolved, 1, 1)(setting.content), setting.dtype)
        shape = self.resolved(setting.shape)
        return setting if shape == setting.shape else Abstract(setting.dtype, shape)

    def applied_to(self, call: Call) -> Call:
        if not self._values:
            return call
        return Call(call.op, {name: self.resolved(x) for name, x in call.arguments.items()})

    def explain(self, error: EshkolError) -> None:
        if error.code == "shape-mismatch":
            error.callers += self._reasons

    def drained(self) -> list[tuple[Dim, Dim]]:
        needed = [self.resolved(pair) for pair in self.needed]
        self.needed.clear()
        return [(left, right) for left, right in needed if left != right]

    def settle(self, label: str | None = None, *, are_given: bool = False) -> None:
        """Take in the equations that the last step needed."""
        for pair in self.drained():
            left, right = self.resolved(pair)
            if sizes.differ(left, right):
                message = f"this needs {pair[0]} = {pair[1]}, but they are {left} and {right}"
                self.explain(error := EshkolError("shape-mismatch", message, label=label))
                self.findings.add("error", error)
            elif left != right:
                self._solve(left, right, None if are_given else site.span)
                if not are_given:
                    self._tell(left, right, label, or_one=False)
        for pair in self.stretched:
            left, right = self.resolved(pair)
            self._tell(left, right, label, or_one=True)
        self.stretched.clear()

    def _solve(self, left: Dim, right: Dim, span: Span | None) -> None:
        """A size without a name gives way to one that has a name, and a later to an earlier."""
        order = sorted(_variables(left, right), key=lambda each: (each.name != "?", -each.serial))
        for variable in order:
            alone = Size({(variable,): 1})
            for value in (alone - left + right, alone + left - right):
                if variable not in _variables(value) and sizes.is_natural(value):
                    self._values[variable] = value
                    if span and variable.name != "?":
                        self._reasons.append(f"{variable} = {value}, as {span} needs")
                    return

    def _tell(self, left: Dim, right: Dim, label: str | None, *, or_one: bool) -> None:
        is_plain = left == right or (or_one and 1 in (left, right))
        if self._is_quiet or is_plain or not _are_named(left, right):
            return
        left, right = sorted((left, right), key=lambda size: (isinstance(size, int), str(size)))
        cap = sizes.other_bounds(left, right) or sizes.other_bounds(right, left)
        equation = f"{left} = {right}" + (", or one is 1" if or_one else "")
        if isinstance(cap, int) and not or_one:
            capped = min(str(left), str(right), key=len)
            self.findings.skip(f"this needs {capped} to be at most {cap}")
        elif is_refutable(left, right) or _has_counterexample(left, right):
            severity: Severity = "warning" if isinstance(right, int) else "unchecked"
            self.findings.add(severity, Narrowing(equation, label))
        else:
            self.findings.skip(f"this works only if {equation}")


def _has_counterexample(left: Dim, right: Dim) -> bool:
    variables = sorted(_variables(left, right), key=lambda each: each.serial)
    values: dict[Variable, Dim] = {each: 101 + 6 * n for n, each in enumerate(variables)}
    return sizes.differ(sizes.substituted(left, values), sizes.substituted(right, values))


def is_refutable(left: Dim, right: Dim) -> bool:
    """Return whether two sizes of different spellings differ for some values of their names."""
    factors = (f for size in (left, right) for f in sizes.factors_in(size))
    return _are_named(left, right) and all(isinstance(each, Variable) for each in factors)
