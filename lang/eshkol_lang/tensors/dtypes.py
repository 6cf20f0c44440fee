"""Element types, and the table that says what mixing two of them gives."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError

DType = np.dtype

BY_NAME: dict[str, DType] = {
    "f64": np.dtype("float64"),
    "f32": np.dtype("float32"),
    "f16": np.dtype("float16"),
    "bf16": np.dtype(jnp.bfloat16),
    "i64": np.dtype("int64"),
    "i32": np.dtype("int32"),
    "i16": np.dtype("int16"),
    "i8": np.dtype("int8"),
    "u64": np.dtype("uint64"),
    "u32": np.dtype("uint32"),
    "u16": np.dtype("uint16"),
    "u8": np.dtype("uint8"),
    "bool": np.dtype("bool"),
    "f8": np.dtype(jnp.float8_e4m3fn),
    "c64": np.dtype("complex64"),
    "c128": np.dtype("complex128"),
    "f4": np.dtype(jnp.float4_e2m1fn),
    "i4": np.dtype(jnp.int4),
    "i2": np.dtype(jnp.int2),
    "u4": np.dtype(jnp.uint4),
    "u2": np.dtype(jnp.uint2),
}
F64, F32, I64, BOOL = (BY_NAME[name] for name in ("f64", "f32", "i64", "bool"))
F8, C64, C128 = (BY_NAME[name] for name in ("f8", "c64", "c128"))
I32, I8, U8 = (BY_NAME[name] for name in ("i32", "i8", "u8"))
_SMALL_INTEGERS = {BY_NAME[name] for name in ("i4", "i2", "u4", "u2")}
_NAMES = {dtype: name for name, dtype in BY_NAME.items()}

_LONG = {"f": "Float", "bf": "BFloat", "i": "Int", "u": "UInt", "c": "Complex", "bool": "Bool"}
BY_NAME |= {
    re.sub(r"[a-z]+", lambda kind: _LONG[kind[0]], name): dtype for dtype, name in _NAMES.items()
}

_WITHOUT_LONG_NAMES: dict[str, Any] = {
    "f8e4m3fnuz": np.dtype(jnp.float8_e4m3fnuz),
    "f8e5m2": np.dtype(jnp.float8_e5m2),
    "f8e5m2fnuz": np.dtype(jnp.float8_e5m2fnuz),
    "f8e8m0": np.dtype(jnp.float8_e8m0fnu),
    "str": np.dtypes.StringDType(),
}
BY_NAME |= _WITHOUT_LONG_NAMES
_NAMES |= {dtype: name for name, dtype in _WITHOUT_LONG_NAMES.items()}
E8M0, STRING = BY_NAME["f8e8m0"], BY_NAME["str"]

_widened: ContextVar[bool] = ContextVar("widened", default=False)


def name_of(dtype: DType) -> str:
    return _NAMES.get(dtype, str(dtype))


def is_supported(dtype: DType) -> bool:
    """Return whether a model's inputs and weights may have `dtype`."""
    return dtype in _NAMES and dtype not in (C64, C128, STRING)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or (dtype.kind == "V" and jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype in _SMALL_INTEGERS


def width(dtype: DType) -> int:
    """Return the bits of an element. In memory, one of fewer than 8 still takes a byte."""
    return jax.dtypes.itemsize_bits(dtype) if dtype.kind == "V" else 8 * dtype.itemsize


def is_narrow(dtype: DType) -> bool:
    """Return whether it is a float of at most 8 bits or an integer of fewer: a type for storage."""
    return dtype in _SMALL_INTEGERS or (is_float(dtype) and dtype.itemsize == 1)


def carrier(dtype: DType) -> DType:
    """Return an ordinary type that holds every value of `dtype`."""
    return (F32 if is_float(dtype) else I8) if is_narrow(dtype) else dtype


def is_complex(dtype: DType) -> bool:
    return dtype.kind == "c"


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or is_complex(dtype)


def part_of(dtype: DType) -> DType:
    """Return the type of the real part of a `dtype`."""
    return np.finfo(dtype).dtype if is_complex(dtype) else dtype


def complex_of(dtype: DType) -> DType:
    """Return the least complex type whose parts hold a float or complex `dtype`."""
    return C128 if part_of(dtype) == F64 else C64


@contextmanager
def widened(is_on: bool = True) -> Iterator[None]:
    """Compute in float64 whatever float type of 16 bits or more the source names."""
    token = _widened.set(is_on)
    try:
        yield
    finally:
        _widened.reset(token)


def in_effect(dtype: DType) -> DType:
    """Return what stands for `dtype` now: 32 bits if JAX's x64 is off, float64 if `widened`."""
    if dtype == STRING:
        return dtype
    if _widened.get() and is_inexact(dtype) and not is_narrow(dtype):
        return C128 if is_complex(dtype) else F64
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def accumulator(dtype: DType) -> DType:
    """Return the type in which sums of `dtype` are taken: for floats, float32 or better."""
    return F32 if is_float(dtype) and dtype.itemsize < F32.itemsize else dtype


def common(operation: str, dtypes: Sequence[DType]) -> DType:
    """Return the type that tensors of `dtypes` share in one op.

    Booleans give way to integers, integers to floats, and a float to the complex type made of it.
    Two float types never mix, and two integer types only if one integer type holds them both.
    """
    distinct = list(dict.fromkeys(dtypes))
    parts = [part_of(dtype) for dtype in distinct if is_complex(dtype)]
    floats = [dtype for dtype in distinct if is_inexact(dtype) and dtype not in parts]
    if len(floats) == 1 or len(distinct) == 1:
        return (floats or distinct)[0]
    if not floats and is_integer(shared := np.result_type(*map(carrier, distinct))):
        return shared
    first, second = map(name_of, (floats or distinct)[:2])
    raise EshkolError(
        "dtype-mismatch",
        f"{operation} cannot mix {first} and {second}",
        hint=f"convert one of them, as in (cast x {first})",
    )


def shortest(element: Any) -> Any:
    """Return an array's element as the Python number of fewest digits that rounds back to it."""
    number = element.item()
    if is_complex(element.dtype):
        return complex(shortest(element.real), shortest(element.imag))
    if not is_float(element.dtype) or element.dtype == F64 or not np.isfinite(number):
        return number
    with np.errstate(over="ignore"):
        candidates = (float(f"{number:.{digits}g}") for digits in range(1, 18))
        return next(short for short in candidates if element.dtype.type(short) == element)
