"""JAX's primitives in terms of ops.

The language's own table serves export, and meets only what our ops come down to. Here are the
primitives that it lacks, those that other code uses more widely, and plainer spellings.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

from jax import lax

from eshkol_lang import ops
from eshkol_lang.ops import bits
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.transforms.lowering import jaxprs  # noqa: F401  It fills the language's table.
from eshkol_lang.transforms.lowering.primitives import LOWERINGS

Lowering = Callable[..., Any]

PRIMITIVES: dict[str, Lowering] = dict(LOWERINGS)


class Unsupported(Exception):
    """It says which form of a primitive has no translation."""


def refuse(condition: object, form: str) -> None:
    if condition:
        raise Unsupported(form)


def translates(name: str) -> Callable[[Lowering], Lowering]:
    def add(function: Lowering) -> Lowering:
        PRIMITIVES[name] = function
        return function

    return add


def _plain(function: Lowering) -> Lowering:
    return lambda *operands, **_: function(*operands)


def _logical(on_booleans: Lowering, on_bits: Lowering) -> Lowering:
    return lambda *xs, result, **_: (on_booleans if result.dtype == dtypes.BOOL else on_bits)(*xs)


def _of_booleans(lowering: Lowering) -> Lowering:
    def lower(x: Abstract, **settings: Any) -> Any:
        refuse(x.dtype != dtypes.BOOL, "on integers")
        return lowering(x, **settings)

    return lower


_SAME_NAME = ops.rsqrt, ops.erfc, ops.lgamma, ops.digamma
PRIMITIVES |= {op.name: _plain(op) for op in _SAME_NAME}
PRIMITIVES |= dict.fromkeys(("name", "sharding_constraint"), _plain(lambda x: x))
PRIMITIVES |= dict.fromkeys(("device_put", "optimization_barrier"), _plain(lambda *xs: list(xs)))
PRIMITIVES |= {name: _of_booleans(LOWERINGS[name]) for name in ("reduce_and", "reduce_or")}
PRIMITIVES |= {
    "and": _logical(ops.logical_and, bits.bit_and),
    "or": _logical(ops.logical_or, bits.bit_or),
    "xor": _logical(ops.logical_xor, bits.bit_xor),
    "not": _logical(ops.logical_not, bits.bit_not),
    "erf_inv": _plain(ops.erfinv),
    "exp2": _plain(lambda x: ops.power(2, x)),
    "pow": lambda x, y, result, **_: ops.power(x, ops.cast(y, result.dtype)),
    "cumprod": lambda x, axis, reverse, **_: ops.cumprod(x, axis, reverse=reverse),
    "rev": lambda x, dimensions, **_: reduce(ops.flip, dimensions, x),
}


@translates("select_n")
def _select(which: Abstract, first: Abstract, *others: Abstract, **_: Any) -> Abstract:
    for position, case in enumerate(others, 1):
        is_chosen = which if which.dtype == dtypes.BOOL else ops.equal(which, position)
        first = ops.where(is_chosen, case, first)
    return first


@translates("round")
def _round(x: Abstract, rounding_method: Any, **_: Any) -> Abstract:
    if rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return ops.round_(x)
    whole = ops.floor(size := ops.absolute(x))
    is_nearer_the_next = ops.greater_equal(ops.subtract(size, whole), 0.5)
    return ops.multiply(ops.sign(x), ops.where(is_nearer_the_next, ops.add(whole, 1), whole))


@translates("top_k")
def _top_k(x: Abstract, k: int, axis: int = -1, **_: Any) -> list[Abstract]:
    values, indices = ops.top_k(x, k, axis=axis)
    return [values, ops.cast(indices, dtypes.I32)]


@translates("sort")
def _sort(*operands: Abstract, dimension: int, num_keys: int, **_: Any) -> list[Abstract]:
    refuse(num_keys != 1, "with several keys")
    keys, *others = operands
    order = ops.argsort(keys, dimension) if others else None
    return [ops.sort(keys, dimension), *(ops.take_along(x, order, axis=dimension) for x in others)]
