"""Exact numbers in compiled code, which has only integers of fixed width and floats.

Whatever would come out differently from exact arithmetic fails a check, or stops the trace.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops, places
from eshkol_lang.data import Scalar
from eshkol_lang.evaluator.branching import Ratio
from eshkol_lang.evaluator.procedures import as_number
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import Op

_MAY_OVERFLOW = {ops.add, ops.subtract, ops.multiply, ops.square, ops.power}
_KEEP_EXACT = {*_MAY_OVERFLOW, ops.divide, ops.negate, ops.absolute, ops.maximum, ops.minimum}
_DECIDE = {
    *(ops.equal, ops.less, ops.greater, ops.less_equal, ops.greater_equal, ops.sign),
    *(ops.floor, ops.ceiling, ops.round_, ops.modulo, ops.remainder),
}


def _is_exact(number: Any) -> bool:
    if type(number) is Scalar:
        return dtypes.is_integer(number.array.dtype)
    return type(number) in (int, Fraction, Ratio)


def checked_number(op: Op, operands: Sequence[Any], result: Any) -> Any:
    """Return the `result` of `op` on Scheme numbers as one."""
    if not isinstance(result, jax.core.Tracer) or not all(map(_is_exact, operands)):
        return as_number(result)
    if op in _DECIDE and any(type(x) in (Ratio, Fraction) and _is_rounded(x) for x in operands):
        raise places.needs_constant("an exact fraction decides something, and is a variable of")
    if op is ops.divide:
        _require(
            ops.logical_not(ops.equal(operands[1], 0)), "division-by-zero", "/ got a divisor of 0"
        )
    if op is ops.sqrt:
        _require(~jnp.isnan(result), "out-of-range", "compiled code has no complex square root")
    if op in _MAY_OVERFLOW and dtypes.is_integer(result.dtype):
        rough = op(*(ops.cast(x, dtypes.F32) for x in operands))
        message = "an exact integer outgrew the range that compiled code has for it"
        _require(abs(rough) < jnp.iinfo(result.dtype).max / 2, "overflow", message)
    return (
        Ratio(result) if op in _KEEP_EXACT and dtypes.is_float(result.dtype) else as_number(result)
    )


def _is_rounded(number: Any) -> bool:
    return type(number) is Ratio or float(number) != number


def _require(valid: Any, code: str, message: str) -> None:
    failures.require(jnp.asarray(valid), jnp.zeros((), int), code, message)
