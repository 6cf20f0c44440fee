"""Writing decision trees, as the TreeEnsembleRegressor that every runtime has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.ml.common import DOMAIN, elements_of
from eshkol_onnx_ops.ml.forests import NO_VOTE, Outcome, tree_ensemble
from eshkol_onnx_ops.ml.trees import COMBINATIONS, TESTS
from eshkol_onnx_ops.spatial import their_name
from eshkol_onnx_ops.table import Emitter, writes

_MODES = {int(test | flag): mode for mode, test in TESTS.items() for flag in (0, Outcome.MISSING)}
_REDUCTIONS = {"sum": ops.sum_, "mean": ops.mean, "min": ops.reduce_min, "max": ops.reduce_max}
_WHOLE_IN_FLOAT32 = 2**24


def _nodes(root: int, children: list[list[int]]) -> Iterator[tuple[int, int, int]]:
    """Yield each split or leaf of a tree, with the places of its children in that order.

    First children may be shared, as those of a chain of tests are. ONNX Runtime shares no others.
    """
    order: list[int] = [root]
    shared: dict[int, int] = {}
    for node in order:
        if node < 0:
            yield node, 0, 0
            continue
        passed, failed = children[node]
        if passed not in shared:
            shared[passed] = len(order)
            order.append(passed)
        order.append(failed)
        yield node, shared[passed], len(order) - 1


def _check_links(children: np.ndarray, roots: np.ndarray, leaf_count: int) -> None:
    links = np.append(children, roots)
    if ((links < -leaf_count) | (links >= len(children))).any():
        raise EshkolError("out-of-range", "tree-ensemble has a branch to no split or leaf")
    for _ in range(len(children) + 1):
        if not len(roots := np.unique(children[roots[roots >= 0]])):
            return
    if (roots >= 0).any():
        raise EshkolError("invalid-value", "tree-ensemble has a cycle")


def _structure(
    leaf_count: int,
    features: np.ndarray,
    thresholds: np.ndarray,
    tests: np.ndarray,
    children: np.ndarray,
    roots: np.ndarray,
) -> tuple[dict[str, Any], np.ndarray]:
    """Return the attributes of the nodes, and the tree, id and row of each leaf among them."""
    _check_links(children, roots, leaf_count)
    if unknown := set(tests.tolist()) - _MODES.keys():
        raise EshkolError("unsupported", f"ONNX has no split with the test {min(unknown)}")
    links = children.tolist()
    trees, ids, nodes, passed, failed = np.array(
        [
            (tree, place, *each)
            for tree, root in enumerate(roots.tolist())
            for place, each in enumerate(_nodes(root, links))
        ]
    ).T
    is_leaf, splits = nodes < 0, nodes.clip(0)
    columns = {
        "treeids": trees,
        "nodeids": ids,
        "truenodeids": passed,
        "falsenodeids": failed,
        "featureids": np.where(is_leaf, 0, features[splits]),
        "modes": np.where(is_leaf, "LEAF", [_MODES[test] for test in tests[splits].tolist()]),
        "missing_value_tracks_true": (~is_leaf & (tests[splits] >= Outcome.MISSING)).astype(int),
    }
    attributes = {f"nodes_{name}": column.tolist() for name, column in columns.items()}
    attributes |= _numbers("nodes_values", np.where(is_leaf, 0, thresholds[splits]))
    return attributes, np.stack([trees, ids, -1 - nodes])[:, is_leaf]


def _numbers(name: str, values: np.ndarray) -> dict[str, Any]:
    if values.dtype == dtypes.F64:
        return {f"{name}_as_tensor": values}
    return {name: values.astype(float).tolist()}


@writes(tree_ensemble)
def _write_trees(
    out: Emitter, x: Abstract, leaves: Abstract, bias: Abstract | None, combine: str, **tables: Any
) -> Any:
    known = {name: elements_of(out, table, "the splits of trees") for name, table in tables.items()}
    count, targets = leaves.shape
    assert isinstance(count, int)
    attributes, (trees, ids, rows) = _structure(count, **known)
    x = ops.cast(x, dtypes.accumulator(x.dtype))
    out.needs_domain(DOMAIN, 3 if x.dtype == dtypes.F64 else 1)

    def regressor(
        at: Any, columns: np.ndarray, weights: np.ndarray, width: Any, **more: Any
    ) -> Any:
        votes = {"treeids": trees[at], "nodeids": ids[at], "ids": columns}
        more |= {f"target_{name}": column.tolist() for name, column in votes.items()}
        more |= _numbers("target_weights", weights.astype(x.dtype))
        made = out.node(
            "ai.onnx.ml.TreeEnsembleRegressor", x, n_targets=width, **attributes, **more
        )
        return out.typed(made, dtypes.F32, (x.shape[0], width))

    values = None if leaves.dtype == dtypes.F64 else out.weight_array(leaves)
    if values is not None:
        is_vote = values[rows] != NO_VOTE[combine]
        is_vote[:, 0] |= targets == 1 or not is_vote.any()
        at, columns = np.nonzero(is_vote)
        function = their_name(COMBINATIONS, combine)
        y = regressor(at, columns, values[rows[at], columns], targets, aggregate_function=function)
    else:  # The operator gives only float32, and so here it says which leaf each tree reaches.
        if count > _WHOLE_IN_FLOAT32:
            raise EshkolError("unsupported", f"ONNX cannot number {count} leaves of trees")
        reached = ops.cast(regressor(..., trees, rows, len(known["roots"])), dtypes.I64)
        y = _REDUCTIONS[combine](ops.gather(leaves, reached), 1)
    if combine in ("min", "max"):
        y = ops.where(ops.equal(y, NO_VOTE[combine]), 0, y)
    return ops.cast(y if bias is None else ops.add(y, ops.cast(bias, y.dtype)), leaves.dtype)
