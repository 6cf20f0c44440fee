"""What a check has found."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from eshkol_lang.errors import EshkolError, Span, site

Severity = Literal["error", "warning", "unchecked"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    problem: EshkolError

    @property
    def place(self) -> tuple[str, int]:
        span = self.problem.span
        return (span.source.name, span.start) if span else ("", 0)


@dataclass
class Findings:
    """`rows` holds the effects that each function of a module was seen to perform."""

    all: list[Finding] = field(default_factory=list)
    rows: dict[str, list[str]] = field(default_factory=dict)

    def add(self, severity: Severity, problem: EshkolError) -> None:
        problem.span = problem.span or site.span
        self.all.append(Finding(severity, problem))

    def skip(self, reason: str, span: Span | None = None) -> None:
        self.add("unchecked", EshkolError("unchecked", reason, span=span))

    def of(self, severity: Severity) -> list[EshkolError]:
        """Return them in the source's order. What a loop repeats counts once."""
        first: dict[object, Finding] = {}
        faults = {each.problem.span for each in self.all if each.severity == "error"}
        for each in self.all:
            span, code = each.problem.span, each.problem.code
            if each.severity == severity and not (severity == "unchecked" and span in faults):
                is_one_of_many = (
                    code in ("unchecked", "undeclared-effect", "fixed-size") or not span
                )
                first.setdefault((span, each.problem.message if is_one_of_many else code), each)
        return [each.problem for each in sorted(first.values(), key=lambda each: each.place)]
