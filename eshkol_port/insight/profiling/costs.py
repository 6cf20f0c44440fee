"""What work costs, and the places in the source that did it."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import jax

from eshkol_lang.errors import Span, site
from eshkol_lang.evaluator import invocations
from eshkol_lang.evaluator.invocations import Invocation
from eshkol_lang.tensors.op import Call, Handler

_LABEL = "eshkol_op_"


@dataclass(frozen=True)
class Cost:
    seconds: float = 0
    flops: float = 0
    bytes_read: float = 0
    bytes_written: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    def __mul__(self, factor: float) -> Cost:
        return Cost(*(each * factor for each in astuple(self)))


def labels_in(text: str) -> list[int]:
    return [*map(int, re.findall(rf"{_LABEL}(\d+)", text))]


class Place(NamedTuple):
    span: Span | None
    invocation: Invocation

    @staticmethod
    def current() -> Place:
        invocation = invocations.current()
        assert invocation
        return Place(site.span, invocation)


@dataclass
class Ledger:
    """The cost of each place. None has the work that XLA added, and that belongs to no line."""

    costs: dict[Place | None, Cost] = field(default_factory=lambda: defaultdict(Cost))
    notes: dict[str, None] = field(default_factory=dict)
    _labelled: list[Place] = field(default_factory=list)

    def labelling(self, handler: Handler, call: Call) -> Any:
        """Trace a call under a label, which JAX and XLA keep through all their changes."""
        self._labelled.append(Place.current())
        with jax.named_scope(f"{_LABEL}{len(self._labelled) - 1}"):
            return handler(call)

    def charge(self, labelled: str, cost: Cost) -> None:
        """Share `cost` among the labels in a text."""
        places = [self._labelled[number] for number in labels_in(labelled)]
        for place in places or [None]:  # type: ignore[list-item]
            self.costs[place] += cost * (1 / max(1, len(places)))
