"""The module `onnx/ml`: what ports of classical models call besides the core ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.ops import as_written
from eshkol_lang.tensors import dtypes, failures, rules, strings
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand
from eshkol_onnx_ops.ml.forests import tree_ensemble
from eshkol_onnx_ops.ml.pairwise import pairwise_probabilities, pairwise_winner

_MODULE = "onnx/ml"
_NEARLY_ZERO = 1e-7
_ROWS_AT_ONCE = 32
_WINITZKI = 0.147


def _labelled(x: Abstract, labels: Sequence[Any]) -> TensorType:
    rules.require(x.ndim in (1, 2), "needs a row, or a matrix of rows")
    rules.require(len(set(labels)) == len(labels), "needs distinct labels")
    rules.unify(x.shape[-1], len(labels), "numbers of columns and of labels")
    return type_of(x)


@op("label-columns", rule=_labelled, module=_MODULE)
def label_columns(x: Array, labels: Sequence[int] | Sequence[str], /) -> Array:
    """`x` itself. In an ONNX export, each of its rows becomes a map from `labels` to numbers."""
    return x


def _positions(x: Any, keys: Any) -> Any:
    """Return where each element of `x` last occurs in `keys`, or -1."""
    if x.dtype == dtypes.STRING:
        places = {key: place for place, key in enumerate(keys.tolist())}
        return strings.each(lambda text: places.get(text, -1), dtypes.in_effect(dtypes.I64), x)
    order = jnp.argsort(keys)
    found = order[jnp.maximum(jnp.searchsorted(keys[order], x, "right") - 1, 0)]
    return jnp.where((keys[found] == x) | (jnp.isnan(keys[found]) & jnp.isnan(x)), found, -1)


def _check_keys(keys: Abstract) -> None:
    rules.require(keys.ndim == 1 and keys.shape[0] != 0, "needs a vector of one key or more")


def _looked_up(x: Abstract, keys: Abstract, values: Abstract, default: Abstract) -> TensorType:
    _check_keys(keys)
    rules.same_shape([keys, values])
    is_value = default.ndim == 0 and default.dtype == values.dtype
    rules.require(is_value, "needs a single default of its values' dtype")
    return TensorType(values.dtype, x.shape)


@op("look-up", rule=_looked_up, domain="anything", module=_MODULE)
def look_up(x: Array, keys: Array, values: Operand, default: Operand, /) -> Array:
    """For each element of `x`, the value of the last key that equals it, or `default`.

    Keys and values are numbers or strings. NaN equals NaN here.
    """
    positions = _positions(x, keys)
    if values.dtype != dtypes.STRING:
        return jnp.append(values, default)[positions]
    table: Any = np.concatenate([values, np.reshape(default, 1)])
    return np.asarray(table[known_elements(positions)], dtypes.STRING)  # type: ignore[return-value]


def _indicated(x: Abstract, categories: Abstract, strict: bool) -> TensorType:
    _check_keys(categories)
    return TensorType(dtypes.in_effect(dtypes.F32), (*x.shape, *categories.shape))


@op("indicators", rule=_indicated, domain="anything", module=_MODULE)
def indicators(x: Array, categories: Array, /, *, strict: bool = False) -> Array:
    """For each element of `x`, a new last axis that is 1 at its category and 0 elsewhere.

    An element that is in no category gives zeros, or if `strict` an error.
    """
    positions = jnp.asarray(_positions(x, categories))
    if strict:
        message = "indicators got a value that is in no category, at element {}"
        places = jnp.arange(positions.size).reshape(positions.shape)
        failures.require(positions >= 0, places, "invalid-value", message)
    marks = positions[..., None] == jnp.arange(len(categories))
    return marks.astype(dtypes.in_effect(dtypes.F32))


def _rows(x: Abstract, **_: Any) -> TensorType:
    return rules.along_axis(x, -1)


@op("normalize-rows", rule=_rows, module=_MODULE)
def normalize_rows(x: Array, norm: Literal["l1", "l2", "max"], /) -> Array:
    """Each row over its norm, or for `'max` its greatest element. If that is 0, the row is kept."""
    if norm == "max":
        size = x.max(-1, keepdims=True)
    else:
        size = (jnp.abs(x) if norm == "l1" else x * x).sum(-1, keepdims=True)
    size = jnp.where(size == 0, 1, size)
    return as_written.divide(x, jnp.sqrt(size) if norm == "l2" else size)


@op("softmax-nonzero", rule=_rows, module=_MODULE)
def softmax_nonzero(x: Array, /) -> Array:
    """`softmax` of the elements in each row that are not within 1e-7 of 0. The others give 0."""
    counts = jnp.abs(x) > _NEARLY_ZERO
    greatest = lax.stop_gradient(jnp.where(counts, x, -jnp.inf).max(-1, keepdims=True))
    powers = jnp.where(counts, jnp.exp(jnp.where(counts, x - greatest, 0)), 0)
    return normalize_rows.function(powers, "l1")


@op("approximate-probit", module=_MODULE)
def approximate_probit(p: Array, /) -> Array:
    """The standard normal quantile of `p` by Winitzki's formula, which ONNX's runtimes use."""
    x = 2 * p - 1
    squared = jnp.where(x == 0, 1e-12, x * x)  # With `x` taken out of the root, it is smooth at 0.
    depth = -jnp.log1p(-squared) / _WINITZKI
    shift = (2 / math.pi) / _WINITZKI - depth * (_WINITZKI / 2)
    ratio = depth / squared / (jnp.sqrt(shift * shift + depth) + shift)
    return x * jnp.sqrt(2 * jnp.where(squared == 1, jnp.inf, ratio))


def _paired(a: Abstract, b: Abstract, squared: bool) -> TensorType:
    rules.require(a.ndim == b.ndim == 2, "needs two matrices of rows")
    rules.unify(a.shape[1], b.shape[1], "numbers of columns")
    return TensorType(a.dtype, (a.shape[0], b.shape[0]))


@partial(jax.jit, static_argnums=2)
def _distances(a: Array, b: Array, squared: bool) -> Array:
    # Differences, a few rows at a time: |a|² + |b|² - 2ab would cancel for near points.
    measure = jax.checkpoint(lambda row: jnp.square(row - b).sum(-1))
    total = lax.map(measure, a, batch_size=_ROWS_AT_ONCE if len(a) else None)
    return total if squared else jnp.where(total == 0, 0, jnp.sqrt(jnp.where(total == 0, 1, total)))


@op("row-distances", rule=_paired, module=_MODULE)
def row_distances(a: Array, b: Array, /, *, squared: bool = False) -> Array:
    """The Euclidean distance from each row of `a` to each row of `b`. Its gradient at 0 is 0."""
    return _distances(a, b, squared)


module = BuiltinModule(
    ops=[
        approximate_probit,
        indicators,
        label_columns,
        look_up,
        normalize_rows,
        pairwise_probabilities,
        pairwise_winner,
        row_distances,
        softmax_nonzero,
        tree_ensemble,
    ]
)
