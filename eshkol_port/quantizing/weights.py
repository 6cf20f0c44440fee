"""A weight as signed 8-bit codes, symmetric about 0, and their scales."""

from __future__ import annotations

import numpy as np

_LARGEST_CODE = 127
_SMALLEST_SCALE = 2.0**-100  # For a channel of zeros. Times an input's scale, it is still not 0.


def encode(
    array: np.ndarray, axis: int, *, per_channel: bool, meets_codes: bool, least_scale: float = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes, and a scale for each slice along `axis` or else one for all.

    If the layer's input is codes too, no two products that a runtime adds can overflow 16 bits.
    """
    values = np.asarray(array, np.float32)
    channels = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    reach = np.abs(channels).max(1)
    if meets_codes and channels.shape[1] > 1:
        reach = np.maximum(reach, _largest_pair(channels, only_neighbours=values.ndim == 2))
    scale = (reach if per_channel else reach.max()) / np.float32(_LARGEST_CODE)
    scale = np.asarray(np.maximum(scale, np.float32(max(least_scale, _SMALLEST_SCALE))))
    spread = scale.reshape(-1, *[1] * (values.ndim - axis - 1)) if per_channel else scale
    return np.rint(values / spread).astype(np.int8), scale


def _largest_pair(channels: np.ndarray, *, only_neighbours: bool) -> np.ndarray:
    """x86 without VNNI adds products in twos and saturates, so two codes must sum to 128 at most.

    A matrix product pairs neighbours. A convolution's pairs depend on the runtime's layout.
    """
    ordered = channels if only_neighbours else np.sort(channels, 1)
    return np.abs(ordered[:, 1:] + ordered[:, :-1]).max(1)
