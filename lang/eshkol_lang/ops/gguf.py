"""The block formats of GGUF files. Each decoder takes the bytes as `[blocks bytes]`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.errors import listing
from eshkol_lang.ops.narrowing import MODULE
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index

_NONLINEAR = np.array(
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32
)
_FLOAT4 = np.arange(16, dtype="u1").view(dtypes.BY_NAME["f4"]).astype("f4")


def _number(data: Array, start: int, dtype: str = "float16") -> Array:
    field = data[:, start : start + np.dtype(dtype).itemsize]
    return lax.bitcast_convert_type(field, dtype).astype(dtypes.F32)[:, None]


def _fields(data: Array, bits: int, run: int) -> Array:
    """Each `run` bytes give their lowest `bits` bits first, and then their next."""
    count, length = data.shape
    runs = data.reshape(count, length // run, 1, run).astype(dtypes.I32)
    planes = (runs >> np.arange(0, 8, bits, dtype="i4")[:, None]) & (2**bits - 1)
    return planes.reshape(count, length * 8 // bits)


def _times(scales: Array, values: Array) -> Array:
    """Each scale serves an equal share of the block."""
    return jnp.repeat(scales, values.shape[1] // scales.shape[1], 1) * values.astype(dtypes.F32)


def _look_up(table: np.ndarray, codes: Array) -> Array:
    return jnp.asarray(table)[codes]


def _nibbles(data: Array) -> Array:
    return _fields(data, 4, 16)


def _five_bits(data: Array) -> Array:
    return _nibbles(data[:, 4:]) + 16 * _fields(data[:, :4], 1, 1)


def _signed(data: Array) -> Array:
    return data.astype(dtypes.I8)


def _less_minima(scales: Array, codes: Array, minima: Array) -> Array:
    return _times(scales, codes) - _times(minima, jnp.ones_like(codes))


def _q2_k(data: Array) -> Array:
    steps, minima = jnp.split(_fields(data[:, :16], 4, 16), 2, 1)
    scales, minima = _times(_number(data, 80), steps), _times(_number(data, 82), minima)
    return _less_minima(scales, _fields(data[:, 16:80], 2, 32), minima)


def _q3_k(data: Array) -> Array:
    steps = _fields(data[:, 96:104], 4, 8) + 16 * _fields(data[:, 104:108], 2, 4) - 32
    codes = _fields(data[:, 32:96], 2, 32) + 4 * _fields(data[:, :32], 1, 32) - 4
    return _times(_times(_number(data, 108), steps), codes)


def _with_six_bit_scales(data: Array, codes: Array) -> Array:
    """Eight scales and eight minima lie in twelve bytes: the last four of each are in two parts."""
    whole, rest = data[:, 4:12].astype(dtypes.I32), _fields(data[:, 12:16], 4, 4)
    first, last = whole & 63, rest + 16 * (whole >> 6)
    scales, minima = (
        _times(_number(data, at), jnp.concatenate([first[:, part], last[:, part]], 1))
        for at, part in ((0, slice(4)), (2, slice(4, 8)))
    )
    return _less_minima(scales, codes, minima)


def _q5_k(data: Array) -> Array:
    codes = _fields(data[:, 48:], 4, 32) + 16 * _fields(data[:, 16:48], 1, 32)
    return _with_six_bit_scales(data, codes)


def _q6_k(data: Array) -> Array:
    codes = _fields(data[:, :128], 4, 64) + 16 * _fields(data[:, 128:192], 2, 32) - 32
    return _times(_times(_number(data, 208), _signed(data[:, 192:208])), codes)


def _iq4_xs(data: Array) -> Array:
    steps = _fields(data[:, 4:8], 4, 1) + 16 * _fields(data[:, 2:4], 2, 1) - 32
    return _times(_times(_number(data, 0), steps), _look_up(_NONLINEAR, _nibbles(data[:, 8:])))


def _tq1_0(data: Array) -> Array:
    """A byte is a fraction of 256, whose digits in base 3 are the codes."""
    runs = (data[:, :32], 5), (data[:, 32:48], 5), (data[:, 48:52], 4)
    shifted = [run * np.uint8(3**place) for run, digits in runs for place in range(digits)]
    return _times(_number(data, 52), (jnp.concatenate(shifted, 1).astype(dtypes.I32) * 3 >> 8) - 1)


def _mxfp4(data: Array) -> Array:
    halves = np.ldexp(np.float32(1), np.arange(256, dtype="i4") - 128)
    return _times(_look_up(halves, data[:, :1]), _look_up(2 * _FLOAT4, _nibbles(data[:, 1:])))


def _nvfp4(data: Array) -> Array:
    scales = (np.arange(256, dtype="u1") & 127).view(dtypes.F8).astype("f4")
    scales[127], scales[255] = 0, 480
    return _times(_look_up(scales, data[:, :4]), _look_up(_FLOAT4, _fields(data[:, 4:], 4, 8)))


def _scaled(codes: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda data: _times(_number(data, 0), codes(data[:, 2:]))


def _shifted(codes: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda data: _times(_number(data, 0), codes(data[:, 4:])) + _number(data, 2)


class Format(NamedTuple):
    elements: int
    bytes: int
    decode: Callable[[Array], Array]


FORMATS = {
    "q1_0": Format(128, 18, _scaled(lambda data: 2 * _fields(data, 1, 1) - 1)),
    "q2_0": Format(64, 18, _scaled(lambda data: _fields(data, 2, 1) - 1)),
    "q4_0": Format(32, 18, _scaled(lambda data: _nibbles(data) - 8)),
    "q4_1": Format(32, 20, _shifted(_nibbles)),
    "q5_0": Format(32, 22, _scaled(lambda data: _five_bits(data) - 16)),
    "q5_1": Format(32, 24, _shifted(_five_bits)),
    "q8_0": Format(32, 34, _scaled(_signed)),
    "q8_1": Format(32, 36, _scaled(lambda data: _signed(data[:, 2:]))),
    "q2_k": Format(256, 84, _q2_k),
    "q3_k": Format(256, 110, _q3_k),
    "q4_k": Format(256, 144, lambda data: _with_six_bit_scales(data, _fields(data[:, 16:], 4, 32))),
    "q5_k": Format(256, 176, _q5_k),
    "q6_k": Format(256, 210, _q6_k),
    "q8_k": Format(256, 292, lambda b: _times(_number(b, 0, "float32"), _signed(b[:, 4:260]))),
    "iq4_nl": Format(32, 18, _scaled(lambda data: _look_up(_NONLINEAR, _nibbles(data)))),
    "iq4_xs": Format(256, 136, _iq4_xs),
    "tq1_0": Format(256, 54, _tq1_0),
    "tq2_0": Format(256, 66, lambda b: _times(_number(b, 64), _fields(b[:, :64], 2, 32) - 1)),
    "mxfp4": Format(32, 17, _mxfp4),
    "nvfp4": Format(64, 36, _nvfp4),
}


def _decoded(
    data: Abstract, shape: Sequence[int], format: str, dtype: dtypes.DType | None
) -> TensorType:
    rules.require(format in FORMATS, f"has no format {format}", f"it has {listing(FORMATS)}")
    rules.require(data.dtype == dtypes.U8 and data.ndim == 1, "needs a vector of u8")
    elements, length, _ = FORMATS[format]
    rules.require(shape and shape[-1] % elements == 0, f"needs rows of whole blocks of {elements}")
    needed = sizes.product(rules.natural(shape)) // elements * length
    rules.unify(data.shape[0], needed, "numbers of bytes given and needed")
    return TensorType(dtypes.in_effect(dtypes.F32) if dtype is None else dtype, tuple(shape))


@op("dequantize-packed", rule=_decoded, module=MODULE)
def dequantize_packed(
    data: Index, shape: Sequence[int], /, *, format: str, dtype: dtypes.DType | None = None
) -> Array:
    """What the bytes `data` hold in a GGUF `format` such as "q4_k": f32 by default."""
    _, length, decode = FORMATS[format]
    values = decode(data.reshape(len(data) // length, length))
    return values.reshape(shape).astype(dtypes.in_effect(dtypes.F32) if dtype is None else dtype)
