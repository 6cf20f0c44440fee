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
        """Whether no check failed, each output was compared, and each kind of check has a pass."""
        kinds = {check.kind for check in self.checks}
        confirmed = {check.kind for check in self.checks if check.status == "pass"}
        outputs = [check for check in self.checks if check.kind == "value"]
        compared = {check.name for check in outputs if check.error is not None}
        return (
            bool(kinds)
            and kinds == confirmed
            and all(check.name in compared for check in outputs)
            and all(check.status != "fail" for check in self.checks)
        )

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
