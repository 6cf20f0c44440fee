"""Float arithmetic that XLA must do as it is written.

XLA multiplies by the reciprocal of a broadcast divisor, so that 41 / 41 is less than 1. It also
regroups `(x + c) - c` and `(a / b) / c`, and drops `log(exp(x))`. A barrier stops all of that, and
on the CPU it is gone before ops are fused. The barriers are inside primitives of our own, so that
`vmap` cannot put a broadcast behind one, and derivatives have none.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from eshkol_lang.tensors import dtypes

_KEEP, _DIVIDE = Primitive("keep"), Primitive("rounded_div")


def kept(x: Array) -> Array:
    """Return `x`, which XLA may then not merge with what reads it."""
    return _KEEP.bind(x) if isinstance(x, jax.core.Tracer) and dtypes.is_float(x.dtype) else x


def divide(a: Array, b: Any) -> Array:
    """Return `a / b` in the dtype of `a`, rounded correctly."""
    if not dtypes.is_float(a.dtype):
        return a / b
    operands = a, jnp.asarray(b, a.dtype)
    rank = max(x.ndim for x in operands)
    return _DIVIDE.bind(
        *(lax.broadcast_to_rank(x, rank) if 0 < x.ndim < rank else x for x in operands)
    )


def _behind_barriers(a: Array, b: Array) -> Array:
    return lax.optimization_barrier(lax.div(*lax.optimization_barrier(jnp.broadcast_arrays(a, b))))


def _transposed(slope: Any, a: Any, b: Array) -> list[Any]:
    if type(slope) is ad.Zero:
        return [None, None]
    dividend = jax.ShapeDtypeStruct(a.aval.shape, a.aval.dtype)
    return [*jax.linear_transpose(lambda x: x / b, dividend)(slope), None]


_KEEP.def_impl(lambda x: x)
_KEEP.def_abstract_eval(lambda x: x)
ad.defjvp(_KEEP, lambda slope, _: slope)
batching.defvectorized(_KEEP)

_DIVIDE.def_impl(jax.jit(_behind_barriers))
_DIVIDE.def_abstract_eval(
    lambda a, b: a.update(shape=jnp.broadcast_shapes(a.shape, b.shape), weak_type=False)
)
ad.defjvp(_DIVIDE, lambda slope, _, b: slope / b, lambda slope, a, b: -slope * a * b**-2)
batching.defbroadcasting(_DIVIDE)

# A custom rule may do such arithmetic on its tangents.
ad.primitive_transposes[_KEEP] = lambda slope, _: [slope]
ad.primitive_transposes[_DIVIDE] = _transposed

# Elsewhere a barrier would stop fusion, and division is approximate in any case.
for _primitive, _on_cpu, _elsewhere in (
    (_KEEP, lax.optimization_barrier, lambda x: x),
    (_DIVIDE, _behind_barriers, lax.div),
):
    mlir.register_lowering(_primitive, mlir.lower_fun(_on_cpu, multiple_results=False), "cpu")
    mlir.register_lowering(_primitive, mlir.lower_fun(_elsewhere, multiple_results=False))
