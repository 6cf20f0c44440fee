"""Seeing which ops a procedure performs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang.data import Record, Symbol, make_list
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.tensors.op import observing


def traced_call(procedure: Procedure, inputs: Sequence[Any]) -> Record:
    """Return a record of the `procedure`, its `inputs`, its `result` and the `ops` on the way."""
    performed: list[Any] = []
    with observing(lambda call, _: performed.append(Symbol(call.op.name))):
        result = machine.call(procedure, *inputs)
    fields = {"procedure": procedure, "inputs": make_list(inputs), "result": result}
    return Record(fields | {"ops": make_list(performed)})
