"""Choosing among classes from a score for each pair of them.

The pairs run (0 1), (0 2) … (1 2) …, and a positive score favours the first of a pair.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array

# LIBSVM's limits. It stops well before it converges, so they are part of the result.
_LEAST_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MOST_SWEEPS = 100


def class_count(scores: Any) -> int:
    pairs = scores.shape[-1] if scores.ndim == 2 else 0
    count = math.isqrt(2 * pairs) + 1 if isinstance(pairs, int) else 0
    is_complete = count > 1 and math.comb(count, 2) == pairs
    rules.require(is_complete, "needs a matrix with a column for each pair of classes")
    return count


def _won(scores: Abstract) -> TensorType:
    class_count(scores)
    return TensorType(dtypes.in_effect(dtypes.I64), scores.shape[:1])


@op("pairwise-winner", rule=_won, module="onnx/ml")
def pairwise_winner(scores: Array, /) -> Array:
    """For each row, the first of the classes that win most pairs.

    The columns are the pairs (0 1), (0 2) … (1 2) …, and a positive score favours the first.
    """
    count = class_count(scores)
    firsts, seconds = (np.eye(count, dtype="float32")[each] for each in np.triu_indices(count, 1))
    votes = (scores > 0).astype("float32") @ (firsts - seconds) + seconds.sum(0)
    return jnp.argmax(votes, 1)


def _coupled(scores: Abstract, slopes: Abstract, offsets: Abstract) -> TensorType:
    count = class_count(scores)
    fits = slopes.shape == offsets.shape == scores.shape[1:]
    rules.require(fits, "needs a slope and an offset for each pair")
    return TensorType(scores.dtype, (scores.shape[0], count))


@jax.jit
def _couple(chances: Array) -> Array:
    """Minimise `p·Qp` over distributions, one coordinate at a time, for each matrix of chances."""
    count = chances.shape[1]
    q = jnp.eye(count, dtype=chances.dtype) * jnp.square(chances).sum(1)[:, None]
    q = q - chances * chances.mT

    def excess(p: Array) -> Array:
        slopes = (q * p[:, None]).sum(2)
        return slopes - (p * slopes).sum(1, keepdims=True)

    def improve(i: Array, p: Array) -> Array:
        step = -excess(p)[:, i] / q[:, i, i]
        return p.at[:, i].add(step) / (1 + step[:, None])

    def sweep(_: Array, p: Array) -> Array:
        is_open = jnp.abs(excess(p)).max(1, keepdims=True) >= _TOLERANCE / count
        return lax.cond(
            is_open.any(),
            lambda: jnp.where(is_open, lax.fori_loop(0, count, improve, p), p),
            lambda: p,
        )

    even = jnp.full(chances.shape[:2], 1 / count, chances.dtype)
    return jnp.where(jnp.isnan(q).any(2), jnp.nan, lax.fori_loop(0, _MOST_SWEEPS, sweep, even))


@op("pairwise-probabilities", rule=_coupled, module="onnx/ml")
def pairwise_probabilities(scores: Array, slopes: Array, offsets: Array, /) -> Array:
    """Each class's probability, from scores laid out as for `pairwise-winner`.

    The first of a pair wins with probability `sigmoid(-(slope·score + offset))`. These are coupled
    by the second method of Wu, Lin and Weng, stopped where LIBSVM stops it.
    """
    count = class_count(scores)
    wins = jax.nn.sigmoid(-(scores * slopes + offsets)).astype(dtypes.accumulator(scores.dtype))
    wins = jnp.clip(wins, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    first, second = np.triu_indices(count, 1)
    chances = jnp.zeros((len(scores), count, count), wins.dtype).at[:, first, second].set(wins)
    return _couple(chances.at[:, second, first].set(1 - wins)).astype(scores.dtype)
