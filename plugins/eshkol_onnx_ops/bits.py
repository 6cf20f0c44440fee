"""Shifts, bitwise logic and packing."""

from __future__ import annotations

from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops.bits import (
    bit_and,
    bit_cast,
    bit_not,
    bit_or,
    bit_xor,
    pack,
    shift_left,
    shift_right,
    unpack,
)
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, same, sizes_of, writes
from eshkol_onnx_ops.types import to_code, to_dtype

same("BitwiseAnd", bit_and)
same("BitwiseOr", bit_or)
same("BitwiseXor", bit_xor)
same("BitwiseNot", bit_not)

reads("BitCast")(lambda x, *, to: bit_cast(x, to_dtype(to)))
writes(bit_cast)(lambda out, x, dtype: out.node("BitCast", x, to=to_code(dtype)))
writes(shift_left)(lambda out, a, b: out.node("BitShift", a, b, direction="LEFT"))
writes(shift_right)(lambda out, a, b: out.node("BitShift", a, b, direction="RIGHT"))


@reads("BitShift")
def _read_shift(a: Abstract, b: Abstract, *, direction: str) -> Abstract:
    if direction not in ("LEFT", "RIGHT"):
        raise Unsupported(f"direction = {direction}")
    return (shift_left if direction == "LEFT" else shift_right)(a, b)


def _digits(width: int | None, radix: int | None, group: int | None) -> dict[str, int]:
    if width is not None and radix is None and group is None:
        rules.require(1 <= width <= 8, "needs 1 to 8 bits")
        return {"radix": 2**width}
    if width is None and radix is not None and group is not None:
        return {"radix": radix, "group": group}
    raise rules.Mismatch("needs either bits, or radix and group_size")


@reads("Pack")
def _read_pack(
    x: Abstract,
    *,
    axis: int,
    output_type: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Abstract:
    return pack(x, axis=axis, dtype=to_dtype(output_type), **_digits(bits, radix, group_size))


@reads("Unpack")
def _read_unpack(
    x: Abstract,
    count: Abstract,
    *,
    axis: int,
    bits: int | None = None,
    radix: int | None = None,
    group_size: int | None = None,
) -> Abstract:
    rules.require(count.ndim == 0, "needs a single count")
    return unpack(x, sizes_of(count)[0], axis=axis, **_digits(bits, radix, group_size))


@writes(pack)
def _write_pack(
    out: Emitter, x: Abstract, radix: int, group: int, axis: int, dtype: dtypes.DType
) -> Any:
    settings = {"radix": radix, "group_size": group, "axis": axis, "output_type": to_code(dtype)}
    return out.node("Pack", ops.cast(x, dtypes.U8), **settings)


@writes(unpack)
def _write_unpack(out: Emitter, x: Abstract, count: Dim, radix: int, group: int, axis: int) -> Any:
    if x.dtype != dtypes.U8 or group != 1 or radix not in (2, 4, 16):
        return out.node("Unpack", x, out.sizes(count), radix=radix, group_size=group, axis=axis)
    # No runtime has Unpack yet, and layers with 4-bit weights come to this.
    axis, width = rules.axis(axis, x.ndim), radix.bit_length() - 1
    shifts = np.arange(8 - width, -1, -width, dtype="u1").reshape(-1, *[1] * (x.ndim - axis - 1))
    fields = shift_right(shift_left(ops.unsqueeze(x, axis + 1), shifts), 8 - width)
    rows = ops.reshape(fields, rules.replaced(x.shape, axis, x.shape[axis] * len(shifts)))
    return ops.slice_(rows, [0, count], axis=axis)
