"""Whole images: decoding them, and bringing them to a size."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.extras import needing
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Length
from eshkol_lang.tensors.sizes import Shape

_BYTE = dtypes.BY_NAME["u8"]
# Pillow knows more, and runs other programs for some of them.
_FORMATS = ("BMP", "JPEG", "JPEG2000", "PNG", "PPM", "TIFF", "WEBP")


def _decoded(data: Abstract, channels: str) -> TensorType:
    rules.require(data.ndim == 1 and data.dtype == _BYTE, "needs a vector of u8")
    return TensorType(_BYTE, (sizes.variable(), sizes.variable(), 1 if channels == "gray" else 3))


@op("decode-image", rule=_decoded, module="eshkol/vision")
def decode_image(data: Index, /, *, channels: Literal["rgb", "bgr", "gray"] = "rgb") -> Array:
    """The `[height width channels]` bytes of a BMP, JPEG, JPEG 2000, PNG, PNM, TIFF or WebP file.

    Data that is none of those gives an empty image. It needs Pillow, and the code is interpreted.
    """
    with needing("eshkol-port[images]"):
        from PIL import Image
    stream, is_gray = io.BytesIO(known_elements(data).tobytes()), channels == "gray"
    try:
        with Image.open(stream, formats=_FORMATS) as image:
            # Pillow would clip deeper samples to 255, where they should be scaled.
            is_deep = image.mode[0] in "IF"
            rules.require(not is_deep, "reads only grey images of 8 bits or fewer")
            pixels = np.atleast_3d(np.asarray(image.convert("L" if is_gray else "RGB")))
    except Image.DecompressionBombError:
        raise rules.Mismatch("got an image that is too large") from None
    except (OSError, ValueError, SyntaxError, EOFError):
        pixels = np.zeros((0, 0, 1 if is_gray else 3), _BYTE)
    return jnp.asarray(pixels[..., ::-1] if channels == "bgr" else pixels)


def _centered(x: Abstract, shape: Shape, axes: Sequence[int] | None) -> TensorType:
    chosen = rules.axes(axes, x.ndim)
    rules.require(len(shape) == len(chosen), f"needs a size for each of {len(chosen)} axes")
    changed = dict(zip(chosen, shape, strict=True))
    return TensorType(x.dtype, rules.natural(changed.get(*each) for each in enumerate(x.shape)))


@op("center-crop-pad", rule=_centered, domain="anything", module="eshkol/vision")
def center_crop_pad(
    x: Array, shape: Sequence[Length], /, *, axes: Sequence[int] | None = None
) -> Array:
    """`x` cropped, or padded with zeros, to `shape` on each of `axes` or on all.

    Both ends change alike, and an odd cell is taken from or added to the far one.
    """
    widths = [(0, 0, 0)] * x.ndim
    for axis, size in zip(rules.axes(axes, x.ndim), shape, strict=True):
        before = int((size - x.shape[axis]) / 2)
        widths[axis] = before, size - x.shape[axis] - before, 0
    return lax.pad(x, jnp.zeros((), x.dtype), widths)
