"""What a verification found."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from typing import Literal

Status = Literal["pass", "fail", "not checked"]


@dataclass(frozen=True)
class Check:
    """One comparison: of an output's value, or of the gradient for a weight or an input.

    `case` says which inputs were used. `error` is relative, and is what `tolerance` limits.
    `difference` is the greatest absolute one.
    """

    kind: Literal["value", "gradient"]
    name: str
    case: str
    status: Status
    error: float | None = None
    tolerance: float | None = None
    difference: float | None = None
    note: str = ""


@dataclass(frozen=True)
class Report:
    """`reference` names what the model was compared with."""

    reference: str
    checks: tuple[Check, ...]
    notes: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether no check failed, every output was compared, and so was a gradient if asked."""
        found: dict[str | None, set[Status]] = {}
        for check in self.checks:
            found.setdefault(check.name if check.kind == "value" else None, set()).add(check.status)
        return bool(found) and all("pass" in each and "fail" not in each for each in found.values())

    def __bool__(self) -> bool:
        return self.passed

    def to_json(self) -> str:
        """Return the report as JSON, in which a number that is not finite is null."""
        checks = [
            {
                field: None if isinstance(value, float) and not math.isfinite(value) else value
                for field, value in asdict(check).items()
            }
            for check in self.checks
        ]
        document = {"passed": self.passed, "reference": self.reference, "notes": self.notes}
        return json.dumps(document | {"checks": checks}, indent=2)
