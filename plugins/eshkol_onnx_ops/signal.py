"""Fourier transforms, windows and filter banks."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops import signal
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Dim
from eshkol_onnx_ops.table import Emitter, reads, sizes_of, writes
from eshkol_onnx_ops.types import to_code, to_dtype

# HammingWindow had no others until opset 29.
_OLD_HAMMING = {"alpha": 25 / 46, "beta": 21 / 46}


def _size(value: Abstract | int | None) -> Dim | None:
    if not isinstance(value, Abstract):
        return value
    found = sizes_of(value)
    rules.require(len(found) == 1, f"needs a single integer where it has {len(found)}")
    return found[0]


def _scalar(out: Emitter, size: Dim | None) -> Any:
    return None if size is None else out.sizes(size)


@reads("DFT")
def _read_dft(
    x: Abstract, length: Abstract | None = None, axis: Any = -2, *, inverse: int, onesided: int
) -> Abstract:
    axis = _size(axis)
    axis = -2 if axis == x.ndim - 2 else axis
    return signal.dft(
        x, axis=axis, length=_size(length), inverse=bool(inverse), onesided=bool(onesided)
    )


@writes(signal.dft)
def _write_dft(
    out: Emitter, x: Abstract, axis: Dim, length: Dim | None, inverse: bool, onesided: bool
) -> Any:
    flags: dict[str, Any] = {"inverse": int(inverse), "onesided": int(onesided)}
    if isinstance(axis, int) and out.opset < 20:
        return out.node("DFT", x, _scalar(out, length), axis=rules.axis(axis, x.ndim), **flags)
    return out.node("DFT", x, _scalar(out, length), out.sizes(axis), **flags)


@reads("STFT", fixed=(2,))
def _read_stft(
    x: Abstract,
    step: Abstract,
    window: Abstract | None = None,
    length: Abstract | None = None,
    *,
    onesided: int,
) -> Abstract:
    x = ops.unsqueeze(x, -1) if x.ndim == 2 else x  # PyTorch writes a real signal so.
    size = _size(length)
    if window is not None and window.shape == (size,):
        size = None
    return signal.stft(x, _size(step), window=window, length=size, onesided=bool(onesided))


@writes(signal.stft)
def _write_stft(
    out: Emitter, x: Abstract, step: Dim, window: Abstract | None, length: Any, onesided: bool
) -> Any:
    if length is None:
        length = x.shape[1] if window is None else window.shape[0]
    return out.node("STFT", x, out.sizes(step), window, out.sizes(length), onesided=int(onesided))


def _window_node(
    out: Emitter, op_type: str, length: Dim, periodic: bool, dtype: dtypes.DType, **more: Any
) -> Any:
    return out.node(
        op_type, out.sizes(length), periodic=int(periodic), output_datatype=to_code(dtype), **more
    )


def _window_row(op_type: str, op: Op) -> None:
    @reads(op_type)
    def read(size: Abstract, *, periodic: int, output_datatype: int) -> Abstract:
        return op(_size(size), periodic=bool(periodic), dtype=to_dtype(output_datatype))

    writes(op)(lambda out, **settings: _window_node(out, op_type, **settings))


_window_row("HannWindow", signal.hann_window)
_window_row("BlackmanWindow", signal.blackman_window)


@reads("HammingWindow")
def _read_hamming(
    size: Abstract,
    *,
    periodic: int,
    output_datatype: int,
    alpha: float = _OLD_HAMMING["alpha"],
    beta: float = _OLD_HAMMING["beta"],
) -> Abstract:
    dtype = to_dtype(output_datatype)
    return signal.hamming_window(
        _size(size), periodic=bool(periodic), alpha=alpha, beta=beta, dtype=dtype
    )


@writes(signal.hamming_window)
def _write_hamming(
    out: Emitter, length: Dim, periodic: bool, dtype: dtypes.DType, **shape: float
) -> Any:
    if out.opset >= 29:
        return _window_node(out, "HammingWindow", length, periodic, dtype, **shape)
    if shape == _OLD_HAMMING:
        return _window_node(out, "HammingWindow", length, periodic, dtype)
    wide = dtype if dtype == dtypes.F64 else dtypes.F32
    hann = ops.multiply(
        signal.hann_window(length, periodic=periodic, dtype=wide), 2 * shape["beta"]
    )
    return ops.cast(ops.add(hann, shape["alpha"] - shape["beta"]), dtype)


@reads("MelWeightMatrix", fixed=(3, 4))
def _read_mel_filters(
    bands: Abstract,
    length: Abstract,
    rate: Abstract,
    low: Abstract,
    high: Abstract,
    *,
    output_datatype: int,
) -> Abstract:
    edges = (ops.reshape(each, []) for each in (low, high))
    counts = map(_size, (bands, length, rate))
    return signal.mel_filters(*counts, *edges, dtype=to_dtype(output_datatype))


@writes(signal.mel_filters)
def _write_mel_filters(
    out: Emitter, low: Abstract, high: Abstract, dtype: dtypes.DType, **counts: Dim
) -> Any:
    edges = (ops.cast(each, dtypes.F32) for each in (low, high))  # ONNX Runtime takes no other.
    return out.node(
        "MelWeightMatrix", *map(out.sizes, counts.values()), *edges, output_datatype=to_code(dtype)
    )
