"""Attention by cuDNN's one kernel, which never stores the scores."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_lang.tensors.op import runs_on
from eshkol_lang.transforms import modes

KERNEL: Literal["cudnn", "xla"] = "cudnn"


def is_available(queries: Array) -> bool:
    """The kernel takes floats of 16 bits, and has one derivative, in reverse mode."""
    is_simple = modes.current() <= {"reverse", "training"} and modes.depth() <= len(modes.current())
    return is_simple and queries.dtype in ("float16", "bfloat16") and runs_on("gpu")


def attend(
    queries: Array, keys: Array, values: Array, seen: Array | None, scale: float | None, blind: int
) -> Array | None:
    """Return None if the kernel refuses these shapes or this GPU.

    A query that has `seen` no key gives the mean of the values, times `blind`.
    """
    if queries.ndim != 4 or keys.shape != values.shape or len(queries) != len(keys):
        return None
    sees_any = True if seen is None else seen.any(-1, keepdims=True)
    if seen is not None:
        seen = jnp.broadcast_to(seen | ~sees_any, (*queries.shape[:-1], keys.shape[-2]))
        queries = jnp.where(sees_any, queries, 0)
    q, k, v = (x.swapaxes(1, 2) for x in (queries, keys, values))
    try:
        result = jax.nn.dot_product_attention(
            q, k, v, mask=seen, scale=scale, implementation=KERNEL
        )
    except (NotImplementedError, RuntimeError):
        return None
    return result.swapaxes(1, 2) * jnp.where(sees_any, 1, blind).astype(result.dtype)
