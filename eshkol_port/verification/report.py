"""What a verification found."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from html import escape
from typing import Any, Literal

from eshkol_lang.errors import Span

Status = Literal["pass", "fail", "not checked"]
Verdict = Literal["pass", "partial", "not verified", "fail"]
Method = Literal["reference", "differences", "reverse mode"]


@dataclass(frozen=True)
class Check:
    """One comparison: of an output, of the gradient for a tensor, of a custom rule, or of a mode.

    `case` says which inputs were used, and `method` what the model was held to. `error` is
    relative, and is what `tolerance` limits; it is None if nothing could be measured.
    `difference` is the greatest absolute one.
    """

    kind: Literal["value", "weight", "gradient", "rule", "mode"]
    name: str
    case: str
    status: Status
    error: float | None = None
    tolerance: float | None = None
    difference: float | None = None
    note: str = ""
    method: Method = "reference"


@dataclass(frozen=True)
class Fault:
    """Where in the source a failure begins. `node` is the reference's name for that value.

    `near` is a weight that was read just before, which tells one layer from another.
    """

    kind: Literal["value", "gradient"]
    summary: str
    file: str
    line: int
    excerpt: str
    node: str | None = None
    error: float | None = None
    cause: str | None = None
    near: str | None = None


def fault_at(span: Span, kind: Any, summary: str, **details: Any) -> Fault:
    excerpt = "\n".join(span.excerpt(None))
    return Fault(kind, summary, span.source.name, span.line, excerpt, **details)


@dataclass(frozen=True)
class Depth:
    """An intermediate value: how far it is from the reference's nearest, and from a float64 run."""

    line: int
    op: str
    node: str
    error: float
    rounding: float
    agrees: bool


@dataclass(frozen=True)
class Report:
    """`reference` names what the model was compared with, and is None if there was nothing."""

    reference: str | None
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()
    faults: tuple[Fault, ...] = ()
    depths: tuple[Depth, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """It is "partial" if enough passed, but something could not be checked."""
        statuses = {check.status for check in self.checks}
        if "fail" in statuses:
            return "fail"
        outputs = [check for check in self.checks if check.kind == "value" and self.reference]
        slopes = [check for check in self.checks if check.kind == "gradient"]
        compared = {check.name for check in outputs if check.error is not None}
        groups = [group for group in (outputs, slopes) if group]
        is_shown = all(any(check.status == "pass" for check in group) for group in groups)
        if not (groups and is_shown and all(check.name in compared for check in outputs)):
            return "not verified"
        return "partial" if "not checked" in statuses else "pass"

    @property
    def passed(self) -> bool:
        """Whether no check failed, each output was compared, and each kind of check has a pass."""
        return self.verdict in ("pass", "partial")

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        from eshkol_port.verification.text import as_text

        return as_text(self)

    def to_json(self) -> str:
        """Return the report as JSON, in which a number that is not finite is null."""

        def fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            return {
                k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in pairs
            }

        summary = {"passed": self.passed, "verdict": self.verdict}
        return json.dumps(summary | asdict(self, dict_factory=fields), indent=2)

    def _repr_html_(self) -> str:
        return f"<pre>{escape(str(self))}</pre>"

    def to_html(self) -> str:
        """Return the report as one page, which needs no other file."""
        from eshkol_port.verification.page import as_page

        return as_page(self)
