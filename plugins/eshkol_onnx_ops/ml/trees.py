"""Reading ONNX's two encodings of decision trees."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.limits import check_unpacked
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.ml.common import (
    TRANSFORMS,
    exceeds,
    for_both_classes,
    labelled,
    one_of,
    rows_of,
    transformed,
)
from eshkol_onnx_ops.ml.forests import NO_VOTE, Outcome, tree_ensemble
from eshkol_onnx_ops.spatial import our_name
from eshkol_onnx_ops.table import Unsupported, reads, stored

# Both are in the order of TreeEnsemble's codes.
TESTS = {
    "BRANCH_LEQ": Outcome.LESS | Outcome.EQUAL,
    "BRANCH_LT": Outcome.LESS,
    "BRANCH_GTE": Outcome.GREATER | Outcome.EQUAL,
    "BRANCH_GT": Outcome.GREATER,
    "BRANCH_EQ": Outcome.EQUAL,
    "BRANCH_NEQ": Outcome.LESS | Outcome.GREATER | Outcome.MISSING,
}
COMBINATIONS = {"AVERAGE": "mean", "SUM": "sum", "MIN": "min", "MAX": "max"}
_MEMBER = len(TESTS)

Attributes = dict[str, Any]


def _reads_every_attribute(op_type: str, version: int) -> Callable[[Callable], Callable]:
    """Add a reader that takes, as keywords, the attributes of one version: they are many."""

    def add(function: Callable) -> Callable:
        schema = schemas.schema_of(op_type, version)
        assert schema is not None
        named = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None)
            for name in schema.attributes
        ]
        first = inspect.Parameter("x", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = inspect.Signature([first, *named])  # type: ignore[attr-defined]
        return reads(op_type)(function)

    return add


def _listed(given: Attributes, name: str) -> np.ndarray:
    values: Any = given.get(f"{name}_as_tensor", given.get(name, ()))
    return np.ravel(values)


def _columns(given: Attributes, prefix: str, *names: str) -> list[np.ndarray]:
    """Return attributes that have one entry each for the same things."""
    found = [_listed(given, f"{prefix}_{name}") for name in names]
    is_table = len(set(map(len, found))) == 1 and len(found[0])
    rules.require(is_table, f"needs {prefix}_ attributes of one length, and not empty")
    return found


def _with_missing(tests: Sequence[int], given: Attributes) -> np.ndarray:
    flags = np.array(given.get("nodes_missing_value_tracks_true") or [0] * len(tests), bool)
    rules.require(len(flags) == len(tests), "needs nodes_ attributes of one length")
    return np.array(tests, int) | (flags * int(Outcome.MISSING))


@dataclass
class _Forest:
    """The tables of `tree-ensemble`. A vote is a leaf, a target and a weight."""

    features: np.ndarray
    thresholds: np.ndarray
    tests: np.ndarray
    children: np.ndarray
    roots: np.ndarray
    leaf_count: int
    votes: tuple[np.ndarray, np.ndarray, np.ndarray]

    def applied(self, x: Abstract, targets: int, combine: str, bias: Any = ()) -> Abstract:
        leaf, target, weight = self.votes
        rules.require(((target >= 0) & (target < targets)).all(), "has a vote for no target")
        rules.require(len(bias) in (0, 1, targets), f"needs {targets} base_values")
        links = np.append(self.children, self.roots)
        exist = (links >= -self.leaf_count) & (links < len(self.features))
        rules.require(exist.all(), "has a branch that leads to no node")
        rules.natural((self.leaf_count, targets))
        check_unpacked("its table of leaves", 8 * len(weight), 8 * self.leaf_count * targets)
        leaves = np.full((self.leaf_count, targets), NO_VOTE[combine])
        merge: Any = {"min": np.minimum, "max": np.maximum}.get(combine, np.add)
        merge.at(leaves, (leaf, target), weight)
        tables = {
            "features": self.features.clip(-1, 2**31 - 1).astype("int32"),
            "thresholds": self.thresholds.astype(x.dtype),
            "tests": self.tests.astype("uint8"),
            "children": self.children.astype("int32"),
            "roots": self.roots.astype("int32"),
            "leaves": leaves.astype(x.dtype),
        } | ({"bias": np.asarray(bias, x.dtype)} if np.any(bias) else {})
        weights = (stored(name, table, "constant") for name, table in tables.items())
        return tree_ensemble(x, *weights, combine=combine)


def _old_forest(given: Attributes, prefix: str) -> _Forest:
    names = "treeids", "nodeids", "modes", "featureids", "values", "truenodeids", "falsenodeids"
    trees, ids, modes, features, thresholds, *branches = _columns(given, "nodes", *names)
    if unknown := set(modes.tolist()) - {"LEAF", *TESTS}:
        raise Unsupported(f"nodes_modes = {min(unknown)}")
    is_leaf = modes == "LEAF"
    codes = np.where(is_leaf, -np.cumsum(is_leaf), np.cumsum(~is_leaf) - 1)
    places = dict(zip(zip(trees.tolist(), ids.tolist(), strict=True), codes.tolist(), strict=True))
    rules.require(len(places) == len(codes), "has two nodes of one id in a tree")

    def find(in_trees: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        found = list(map(places.get, zip(in_trees.tolist(), wanted.tolist(), strict=True)))
        rules.require(None not in found, "names a node that its tree lacks")
        return np.array(found, int)

    *voters, targets, weights = _columns(given, prefix, "treeids", "nodeids", "ids", "weights")
    ends = find(*voters)
    tests = _with_missing([TESTS.get(mode, Outcome.LESS) for mode in modes.tolist()], given)
    children = np.full((len(codes), 2), -1)
    children[~is_leaf] = np.stack([find(trees[~is_leaf], each[~is_leaf]) for each in branches], 1)
    splits = np.flatnonzero(~is_leaf) if not is_leaf.all() else [0]  # The table is never empty.
    return _Forest(
        np.where(is_leaf, 0, features)[splits],
        thresholds[splits],
        tests[splits],
        children[splits],
        codes[np.sort(np.unique(trees, return_index=True)[1])],
        int(is_leaf.sum()),
        (-1 - ends[ends < 0], targets[ends < 0], weights[ends < 0]),
    )


def _old_inputs(x: Abstract, given: Attributes) -> tuple[Abstract, np.ndarray]:
    """Return the rows, in a type that holds the thresholds, and the base values."""
    is_wide = dtypes.F64 in (
        x.dtype,
        getattr(given.get("nodes_values_as_tensor"), "dtype", x.dtype),
    )
    bias = _listed(given, "base_values")
    return rows_of(x, dtypes.F64 if is_wide else dtypes.F32), bias


@_reads_every_attribute("ai.onnx.ml.TreeEnsembleRegressor", 3)
def _read_regressor(x: Abstract, **given: Any) -> Abstract:
    combine = our_name(COMBINATIONS, "aggregate_function", given["aggregate_function"])
    x, bias = _old_inputs(x, given)
    scores = _old_forest(given, "target").applied(x, given.get("n_targets", 0), combine, bias)
    return ops.cast(transformed(scores, given["post_transform"]), dtypes.F32)


@_reads_every_attribute("ai.onnx.ml.TreeEnsembleClassifier", 3)
def _read_classifier(x: Abstract, **given: Any) -> list[Abstract]:
    labels = one_of(
        "labels", ints=given.get("classlabels_int64s"), strings=given.get("classlabels_strings")
    )
    x, bias = _old_inputs(x, given)
    forest, post_transform = _old_forest(given, "class"), given["post_transform"]
    _, targets, weights = forest.votes
    # Converters give two classes one score: the second one's, as a probability or as a margin.
    is_binary = len(labels) == 2 and len(set(targets.tolist())) == 1
    is_probability = bool((weights >= 0).all()) and post_transform == "NONE"
    bound = 0.5 if is_probability else 0
    if is_binary and len(bias) + targets[0] > 1:  # Runtimes disagree on what that means.
        raise Unsupported(f"{len(bias)} base_values with votes for class {targets[0]} alone")
    if is_binary and targets[0] == 0:
        score = forest.applied(x, 1, "sum", bias)
        winners = exceeds(score, bound)
        scores = for_both_classes(score, post_transform, is_probability=is_probability)
    else:
        bias = np.pad(bias, (0, max(len(labels) - len(bias), 0)))
        totals = forest.applied(x, len(labels), "sum", bias)
        winners, scores = ops.argmax(totals), transformed(totals, post_transform)
        if is_binary:
            winners = exceeds(ops.slice_(totals, [1, 2], axis=1), bound)
    return [labelled(winners, labels), ops.cast(scores, dtypes.F32)]


def _member_sets(given: Attributes, count: int) -> list[np.ndarray]:
    values = _listed(given, "membership_values")
    sets = [part[~np.isnan(part)] for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    rules.require(len(sets) >= count, "needs membership_values for each BRANCH_MEMBER")
    return sets[:count]


@_reads_every_attribute("ai.onnx.ml.TreeEnsemble", 5)
def _read_ensemble(x: Abstract, **given: Any) -> Abstract:
    names = "truenodeids", "falsenodeids", "trueleafs", "falseleafs"
    modes, features, thresholds, *branches = _columns(
        given, "nodes", "modes", "featureids", "splits", *names
    )
    targets, weights = _columns(given, "leaf", "targetids", "weights")
    ids, are_leaves, roots = (
        np.stack(branches[:2], 1),
        np.stack(branches[2:], 1),
        given["tree_roots"],
    )
    rules.require(ids.min() >= 0 and min(roots, default=-1) >= 0, "has a branch to no node")
    rules.require(
        max(*roots, ids[are_leaves == 0].max(initial=0)) < len(ids), "has a branch to no node"
    )
    kinds = [_coded([*TESTS.values(), Outcome.EQUAL], "nodes_modes", m) for m in modes.tolist()]
    splits = [
        [*each]
        for each in zip(
            features,
            thresholds,
            _with_missing(kinds, given),
            np.where(are_leaves, -1 - ids, ids),
            strict=True,
        )
    ]
    members = np.flatnonzero(modes == _MEMBER)
    for at, values in zip(members, _member_sets(given, len(members)), strict=True):
        # A set is a chain of tests for equality.
        feature, _, test, (passed, failed) = splits[at]
        for value in values[1:]:
            splits.append([feature, value, test, (passed, failed)])
            failed = len(splits) - 1
        splits[at] = [feature, values[0] if len(values) else np.nan, test, (passed, failed)]
    features, thresholds, tests, children = map(np.array, zip(*splits, strict=True))
    votes = np.arange(len(weights)), targets, weights
    forest = _Forest(features, thresholds, tests, children, np.array(roots), len(weights), votes)
    combine = _coded([*COMBINATIONS.values()], "aggregate_function", given["aggregate_function"])
    scores = forest.applied(rows_of(x, x.dtype), given.get("n_targets", 0), combine)
    return transformed(scores, _coded([*TRANSFORMS], "post_transform", given["post_transform"]))


def _coded(meanings: Sequence[Any], attribute: str, code: int) -> Any:
    if not 0 <= code < len(meanings):
        raise Unsupported(f"{attribute} = {code}")
    return meanings[code]
