"""Fourier transforms, windows and filter banks: the module `eshkol/signal`.

A signal's last axis has size 1 if it is real, and otherwise holds the real and imaginary parts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Length
from eshkol_lang.tensors.sizes import Dim

_MODULE = "eshkol/signal"


def _positive(size: Dim, what: str) -> Dim:
    rules.require(not isinstance(size, int) or size > 0, f"needs a {what} of 1 or more")
    return size


def _check_parts(x: Abstract) -> None:
    is_signal = x.ndim > 1 and not all(sizes.differ(x.shape[-1], parts) for parts in (1, 2))
    rules.require(is_signal, "needs a last axis of 1 for real numbers, or 2 for complex ones")


def _transformed(
    x: Abstract, axis: Dim, length: Dim | None, inverse: bool, onesided: bool
) -> TensorType:
    _check_parts(x)
    is_real = inverse and onesided
    rules.require(not is_real or x.shape[-1] != 1, "needs a complex spectrum to invert one side")
    shape = list(x.shape[:-1])
    if isinstance(axis, int):
        axis = rules.axis(axis, x.ndim)
        rules.require(axis < len(shape), "cannot transform the axis of real and imaginary parts")
        usual = 2 * (shape[axis] - 1) if is_real else shape[axis]
        length = _positive(usual if length is None else length, "length")
        shape[axis] = length // 2 + 1 if onesided and not inverse else length
    elif onesided or length is not None:
        shape = [sizes.variable() for _ in shape]
    return TensorType(x.dtype, rules.natural((*shape, 1 if is_real else 2)))


def _fourier(x: Array, axis: int, length: int | None, inverse: bool, onesided: bool) -> Array:
    x = x.astype(dtypes.accumulator(x.dtype))
    signal = x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])
    if inverse and onesided:
        return jnp.fft.irfft(signal, length, axis)[..., None]
    length = length or signal.shape[axis]
    if x.shape[-1] == 1 and not inverse:  # Mirroring one side keeps the symmetry exact.
        side = jnp.fft.rfft(signal, length, axis)
        mirror = jnp.flip(lax.slice_in_dim(side, 1, (length + 1) // 2, axis=axis), axis).conj()
        spectrum = side if onesided else jnp.concatenate([side, mirror], axis)
    else:
        spectrum = (jnp.fft.ifft if inverse else jnp.fft.fft)(signal, length, axis)
        spectrum = lax.slice_in_dim(spectrum, 0, length // 2 + 1 if onesided else None, axis=axis)
    return jnp.stack([spectrum.real, spectrum.imag], -1)


@op("dft", rule=_transformed, module=_MODULE)
def dft(
    x: Array,
    /,
    *,
    axis: Length = -2,
    length: Length | None = None,
    inverse: bool = False,
    onesided: bool = False,
) -> Array:
    """The discrete Fourier transform along `axis` of `x`, cut or padded with zeros to `length`.

    The last axis of `x` is 1 for real numbers or 2 for complex ones. A `onesided` transform keeps
    the first `length/2 + 1` frequencies, and its `inverse` makes a real signal of those.
    """
    return _fourier(x, axis % x.ndim, length, inverse, onesided).astype(x.dtype)


def _frame_length(x: Any, window: Any, length: Dim | None) -> Any:
    if window is None:
        return x.shape[1] if length is None else length
    rules.require(window.ndim == 1, "needs a vector as its window")
    size = window.shape[0]
    return size if length is None else rules.unify(size, length, "window and frame lengths")


def _framed(
    x: Abstract, step: Dim, window: Abstract | None, length: Dim | None, onesided: bool
) -> TensorType:
    rules.require(x.ndim == 3, "needs a signal [batch samples parts]")
    _check_parts(x)
    length = _positive(_frame_length(x, window, length), "frame length")
    too_long = sizes.is_natural(length - x.shape[1] - 1)
    rules.require(not too_long, f"has a frame of {length} on a signal of {x.shape[1]}")
    frames = (x.shape[1] - length) // _positive(step, "step") + 1
    return TensorType(x.dtype, (x.shape[0], frames, length // 2 + 1 if onesided else length, 2))


@op("stft", rule=_framed, module=_MODULE)
def stft(
    x: Array,
    step: Length,
    /,
    *,
    window: Array | None = None,
    length: Length | None = None,
    onesided: bool = True,
) -> Array:
    """The `dft` of a frame of `x` every `step` samples, as `[batch frames frequencies 2]`.

    `x` is `[batch samples parts]` and is not padded. A frame is multiplied by `window`, and has
    its length, or `length`, or the whole signal's.
    """
    size = _frame_length(x, window, length)
    starts = jnp.arange(0, x.shape[1] - size + 1, step)
    frames = x.astype(dtypes.accumulator(x.dtype))[:, starts[:, None] + jnp.arange(size)]
    if window is not None:
        frames = frames * window[:, None]
    return _fourier(frames, 2, None, False, onesided).astype(x.dtype)


def _tapered(length: Dim, periodic: bool, dtype: dtypes.DType, **_: Any) -> TensorType:
    rules.require(periodic or length != 1, "needs a length of 2 or more to be symmetric")
    return TensorType(dtype, rules.natural([length]))


def _cosines(amplitudes: Sequence[float], length: int, periodic: bool, dtype: Any) -> Array:
    angles = np.linspace(0, 2 * np.pi, length, endpoint=not periodic)
    waves = (amplitude * np.cos(k * angles) for k, amplitude in enumerate(amplitudes))
    return jnp.asarray(np.asarray(sum(waves)).astype(dtype))


@op("hann-window", rule=_tapered, module=_MODULE)
def hann_window(
    length: Length, /, *, periodic: bool = True, dtype: dtypes.DType = dtypes.F32
) -> Array:
    """`(1 - cos t) / 2` over one turn of `t`, whose end a `periodic` window leaves out."""
    return _cosines((0.5, -0.5), length, periodic, dtype)


@op("hamming-window", rule=_tapered, module=_MODULE)
def hamming_window(
    length: Length,
    /,
    *,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    dtype: dtypes.DType = dtypes.F32,
) -> Array:
    """`alpha - beta cos t`, laid out as `hann-window` is."""
    return _cosines((alpha, -beta), length, periodic, dtype)


@op("blackman-window", rule=_tapered, module=_MODULE)
def blackman_window(
    length: Length, /, *, periodic: bool = True, dtype: dtypes.DType = dtypes.F32
) -> Array:
    """`0.42 - 0.5 cos t + 0.08 cos 2t`, laid out as `hann-window` is."""
    return _cosines((0.42, -0.5, 0.08), length, periodic, dtype)


def _banked(
    bands: Dim, length: Dim, rate: Dim, low: Abstract, high: Abstract, dtype: dtypes.DType
) -> TensorType:
    rules.require(low.ndim == high.ndim == 0, "needs single numbers as its frequencies")
    _positive(rate, "sample rate")
    return TensorType(dtype, rules.natural((_positive(length, "length") // 2 + 1, bands)))


@op("mel-filters", rule=_banked, module=_MODULE)
def mel_filters(
    bands: Length,
    length: Length,
    rate: Length,
    low: Array,
    high: Array,
    /,
    *,
    dtype: dtypes.DType = dtypes.F32,
) -> Array:
    """The `[length/2 + 1  bands]` matrix that takes a one-sided spectrum to the mel scale.

    Each band is a triangle of height 1 with its corners on whole bins. The corners start at `low`
    hertz, and are a step apart that is `1/(bands + 2)` of the way in mels to `high`.
    """
    limits = jnp.stack([low, high]).astype(float)
    bins = jnp.floor((length + 1) * limits / rate)
    message = "mel-filters got {} hertz, which is outside the spectrum"
    failures.require((bins >= 0) & (bins <= length // 2), limits, "out-of-range", message)
    octaves = jnp.log1p(limits / 700)
    hertz = 700 * jnp.expm1(jnp.linspace(octaves[0], octaves[1], bands + 2, endpoint=False))
    corners = jnp.floor((length + 1) * hertz / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    at = jnp.arange(length // 2 + 1)[:, None]
    sides = jnp.maximum(jnp.where(at < peak, peak - left, right - peak), 1)
    return jnp.maximum(1 - jnp.abs(at - peak) / sides, 0).astype(dtype)
