"""Decision trees as tables, walked for every row and tree at once."""

from __future__ import annotations

from enum import IntFlag
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import as_written
from eshkol_lang.tensors import dtypes, failures, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index, Operand

TABLES = ("features", "thresholds", "tests", "children", "roots", "leaves", "bias")
NO_VOTE = {"sum": 0.0, "mean": 0.0, "min": float("inf"), "max": -float("inf")}


class Outcome(IntFlag):
    """How a feature compares with a threshold. A test is the outcomes that pass it."""

    LESS = 1
    EQUAL = 2
    GREATER = 4
    MISSING = 8


def _voted(x: Abstract, leaves: Abstract, bias: Abstract | None, **tables: Any) -> TensorType:
    rules.require(x.ndim == 2, "needs a matrix of rows")
    rules.require(x.shape[1] != 0, "needs rows of one feature or more")
    count = rules.same_shape([tables[name] for name in ("features", "thresholds", "tests")])
    rules.require(len(count) == 1 and count != (0,), "needs vectors with one entry for each split")
    rules.require(tables["children"].shape == (*count, 2), "needs two children for each split")
    roots = tables["roots"]
    rules.require(roots.ndim == 1 and roots.shape != (0,), "needs a vector of one root or more")
    is_table = leaves.ndim == 2 and 0 not in leaves.shape and dtypes.is_float(leaves.dtype)
    rules.require(is_table, "needs a row of floats for each leaf")
    rules.stretches_to(bias, leaves.shape[1:], "bias")
    return TensorType(leaves.dtype, (x.shape[0], leaves.shape[1]))


@jax.jit
def _walk(
    x: Array, features: Array, thresholds: Array, tests: Array, children: Array, roots: Array
) -> Array:
    """Return where each row ends in each tree, as `[trees rows]`."""

    def descend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        at, depth = state
        split = jnp.maximum(at, 0)
        value = x.at[jnp.arange(len(x)), features[split]].get(mode="clip")
        threshold = thresholds[split]
        outcome = jnp.select(
            [jnp.isnan(value), value < threshold, value == threshold],
            [int(Outcome.MISSING), int(Outcome.LESS), int(Outcome.EQUAL)],
            int(Outcome.GREATER),
        )
        fails = (tests[split] & outcome) == 0
        return jnp.where(at < 0, at, children[split, fails.astype(int)]), depth + 1

    def is_unfinished(state: tuple[Array, Array]) -> Array:
        return (state[0] >= 0).any() & (state[1] < len(features))

    def tree(root: Array) -> Array:
        start = jnp.full(len(x), root, children.dtype)
        return lax.while_loop(is_unfinished, descend, (start, jnp.asarray(0)))[0]

    return lax.map(tree, roots)


@partial(jax.jit, static_argnums=2)
def _tally(leaves: Array, reached: Array, combine: str) -> Array:
    # One tree after another, as runtimes add them: the rounding decides a tied vote.
    merge: Any = {"min": jnp.minimum, "max": jnp.maximum}.get(combine, jnp.add)
    nothing = jnp.full((reached.shape[1], leaves.shape[1]), NO_VOTE[combine], leaves.dtype)
    total, _ = lax.scan(lambda total, at: (merge(total, leaves[at]), None), nothing, reached)
    if combine in ("min", "max"):
        return jnp.where(total == nothing, 0, total)
    return as_written.divide(total, len(reached)) if combine == "mean" else total


@op("tree-ensemble", rule=_voted, fields={name: name for name in TABLES}, module="onnx/ml")
def tree_ensemble(
    x: Array,
    features: Index,
    thresholds: Array,
    tests: Index,
    children: Index,
    roots: Index,
    leaves: Operand,
    bias: Operand | None = None,
    /,
    *,
    combine: Literal["sum", "mean", "min", "max"] = "sum",
) -> Array:
    """The rows of `leaves` that each row of `x` reaches from `roots`, combined, plus `bias`.

    A split compares a feature with a threshold. Its test is the sum of the outcomes that lead to
    its first child: 1 less, 2 equal, 4 greater, 8 NaN. A child or a root of `-1 - n` is leaf `n`.
    A `'min` or `'max` of nothing but its own identity, an infinity, is 0. Only `leaves` and `bias`
    have a gradient.
    """
    message = f"tree-ensemble reads feature {{}} of a row of {x.shape[1]}"
    failures.require((features >= 0) & (features < x.shape[1]), features, "out-of-range", message)
    links = jnp.append(children, roots).astype(int)
    exist = (links >= -len(leaves)) & (links < len(features))
    failures.require(exist, links, "out-of-range", "tree-ensemble has no split or leaf {}")
    x, thresholds = lax.stop_gradient((x, thresholds))
    ends = _walk(x, features, thresholds, tests, children, roots)
    failures.require(ends < 0, ends, "invalid-value", "tree-ensemble has a cycle through split {}")
    y = _tally(leaves.astype(dtypes.accumulator(leaves.dtype)), -1 - ends, combine)
    return (y if bias is None else y + bias).astype(leaves.dtype)
