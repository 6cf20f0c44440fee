"""The tensor procedures that are written in Python."""

from typing import Any

from eshkol_lang.evaluator.procedures import OpProcedure
from eshkol_lang.library.tensor import making

BASE_VALUES: dict[str, Any] = {}
"""What every file starts with."""

XLA_VALUES: dict[str, Any] = {**{op.name: OpProcedure(op) for op in making.OPS}, **making.library}
"""What `eshkol/xla` adds or shadows."""
