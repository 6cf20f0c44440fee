"""Factors of matrices, and what is computed from them. Axes before the last two are a batch.

A matrix that has no such factors is an error, never NaN.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.tensors import dtypes, failures, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array
from eshkol_lang.tensors.sizes import Dim, Shape

# A pivot within this many roundings of the terms that cancelled to give it is noise.
_ROUNDINGS = 4
# Loose enough for the steps of a finite difference, which move one element of a pair.
_ASYMMETRY = 1e-3


def _matrices(a: Abstract) -> tuple[Shape, Dim, Dim]:
    rules.require(a.ndim >= 2, "needs a matrix, or a batch of them")
    rules.require(0 not in a.shape[-2:], "needs a matrix that is not empty")
    wide = a.dtype == dtypes.accumulator(a.dtype)
    rules.require(wide, "needs 32 bits or more", "convert the matrix, as in (cast a f32)")
    return a.shape[:-2], a.shape[-2], a.shape[-1]


def _square(a: Abstract) -> TensorType:
    rules.unify(*_matrices(a)[1:], "numbers of rows and columns")
    return type_of(a)


def _require(valid: Array, code: str, message: str) -> None:
    failures.require(valid, jnp.zeros((), int), code, message)


def _diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def _require_regular(name: str, a: Array) -> None:
    packed = jnp.abs(lax.linalg.lu(lax.stop_gradient(a))[0])
    cancelled = jnp.sum(jnp.tril(packed, -1) * packed.mT, -1)
    is_noise = _diagonal(packed) <= _ROUNDINGS * jnp.finfo(packed.dtype).eps * cancelled
    _require(~is_noise, "singular", f"{name} got a singular matrix")


def _require_symmetric(name: str, a: Array) -> None:
    a = lax.stop_gradient(a)
    allowed = _ASYMMETRY * jnp.max(jnp.abs(a), (-2, -1), keepdims=True)
    is_skew = jnp.abs(a - jnp.conj(a.mT)) > allowed
    _require(~is_skew, "invalid-value", f"{name} got a matrix that is not symmetric")


@jax.custom_jvp
def _determinant(a: Array) -> Array:
    """Multiply the pivots. JAX adds their logarithms, which leaves 24 as 23.999999999999993."""
    if a.shape[-1] <= 3:
        return jnp.linalg.det(a)
    packed, swaps, _ = lax.linalg.lu(a)
    signs = jnp.where(swaps == jnp.arange(a.shape[-1]), 1, -1)
    return jnp.prod(_diagonal(packed) * signs.astype(a.dtype), -1)


_determinant.defjvps(lambda tangent, _, a: jax.jvp(jnp.linalg.det, [a], [tangent])[1])


@op("det", rule=lambda a: TensorType(a.dtype, _square(a).shape[:-2]), takes_complex=True)
def det(a: Array, /) -> Array:
    """The determinant."""
    return _determinant(a)


@op("inverse", rule=_square, takes_complex=True)
def inverse(a: Array, /) -> Array:
    """The inverse of a matrix that is not singular."""
    _require_regular("inverse", a)
    return jnp.linalg.inv(a)


def _solved(a: Abstract, b: Abstract) -> TensorType:
    _square(a)
    rules.require(b.ndim, "needs a vector or a matrix on the right")
    rules.unify(a.shape[-1], b.shape[-2:][0], "numbers of rows")
    return TensorType(a.dtype, (*rules.broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


@op("solve", rule=_solved, takes_complex=True)
def solve(a: Array, b: Array, /) -> Array:
    """The `x` for which `(matmul a x)` is `b`, a vector or a matrix. `a` must not be singular."""
    _require_regular("solve", a)
    return jnp.linalg.solve(a, b)


@op("cholesky", rule=_square, takes_complex=True)
def cholesky(a: Array, /) -> Array:
    """The lower triangle `l` whose product with its transpose is the positive definite `a`."""
    _require_symmetric("cholesky", a)
    lower = jnp.linalg.cholesky(a)
    message = "cholesky got a matrix that is not positive definite"
    _require(jnp.real(_diagonal(lower)) > 0, "singular", message)
    return lower


def _two_factors(a: Abstract) -> list[TensorType]:
    batch, rows, columns = _matrices(a)
    inner = sizes.minimum(rows, columns)
    return [TensorType(a.dtype, (*batch, *shape)) for shape in ((rows, inner), (inner, columns))]


def _pivoted(a: Abstract) -> list[TensorType]:
    return [*_two_factors(a), TensorType(dtypes.in_effect(dtypes.I64), a.shape[:-1])]


@op("lu", rule=_pivoted, takes_complex=True)
def lu(a: Array, /) -> list[Array]:
    """The list `[l u order]`: triangles whose product is `a` with its rows in `order`."""
    packed, _, order = lax.linalg.lu(a)
    rows, inner = a.shape[-2], min(a.shape[-2:])
    lower = jnp.tril(packed[..., :inner], -1) + jnp.eye(rows, inner, dtype=a.dtype)
    return [lower, jnp.triu(packed[..., :inner, :]), order.astype(int)]


@op("qr", rule=_two_factors, takes_complex=True)
def qr(a: Array, /) -> list[Array]:
    """The list `[q r]`: orthonormal columns and an upper triangle, whose product is `a`."""
    return list(jnp.linalg.qr(a))


def _singular_factors(a: Abstract) -> list[TensorType]:
    left, right = _two_factors(a)
    return [left, TensorType(dtypes.part_of(a.dtype), right.shape[:-1]), right]


@op("svd", rule=_singular_factors, takes_complex=True)
def svd(a: Array, /) -> list[Array]:
    """The list `[u s vt]` for which `a` is `(matmul (* u s) vt)`. The values `s` descend."""
    return list(jnp.linalg.svd(a, full_matrices=False))


def _eigenpairs(a: Abstract) -> list[TensorType]:
    return [TensorType(dtypes.part_of(a.dtype), _square(a).shape[:-1]), type_of(a)]


@op("eigh", rule=_eigenpairs, takes_complex=True)
def eigh(a: Array, /) -> list[Array]:
    """The list of a symmetric matrix's eigenvalues, ascending, and its eigenvectors as columns."""
    _require_symmetric("eigh", a)
    return list(jnp.linalg.eigh(a))
