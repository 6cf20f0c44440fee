"""Linear models and support vector machines."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.ml.common import (
    elements_of,
    exceeds,
    for_both_classes,
    labelled,
    matrix,
    one_of,
    rows_of,
    transformed,
)
from eshkol_onnx_ops.ml.ops import row_distances
from eshkol_onnx_ops.ml.pairwise import class_count, pairwise_probabilities, pairwise_winner
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, stored, writes

Floats = Sequence[float]


def _affine(x: Abstract, rows: np.ndarray, bias: Floats, role: str = "trained") -> Abstract:
    rules.require(len(bias) in (0, len(rows)), f"needs {len(rows)} intercepts, got {len(bias)}")
    weight = stored("weight", np.ascontiguousarray(rows.T), role)
    return ops.linear(x, weight, stored("bias", np.array(bias, dtypes.F32), role) if bias else None)


@reads("ai.onnx.ml.LinearRegressor")
def _read_linear_regressor(
    x: Abstract,
    *,
    targets: int,
    post_transform: str,
    coefficients: Floats = (),
    intercepts: Floats = (),
) -> Abstract:
    scores = _affine(rows_of(x), matrix(coefficients, targets, "coefficients"), intercepts)
    return transformed(scores, post_transform)


@reads("ai.onnx.ml.LinearClassifier")
def _read_linear_classifier(
    x: Abstract,
    *,
    coefficients: Floats,
    post_transform: str,
    multi_class: int,  # It says how the model was fitted, and changes nothing.
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
) -> list[Abstract]:
    labels, x = one_of("labels", ints=classlabels_ints, strings=classlabels_strings), rows_of(x)
    count = len(intercepts) or (1 if len(coefficients) == x.shape[1] else len(labels))
    scores = _affine(x, matrix(coefficients, count, "coefficients"), intercepts)
    if count == 1 and len(labels) == 2:
        both = for_both_classes(scores, post_transform, is_probability=True)
        return [labelled(exceeds(scores, 0), labels), both]
    rules.require(count == len(labels), f"has {len(labels)} labels for {count} scores")
    if count == 1:
        raise Unsupported("a single class")
    return [labelled(ops.argmax(scores), labels), transformed(scores, post_transform)]


def _kernel(x: Abstract, vectors: np.ndarray, kernel_type: str, parameters: Floats) -> Abstract:
    """Return the kernel of each row with each support vector."""
    rules.require(len(parameters) in (0, 3), "needs three kernel_params")
    gamma, shift, degree = (dtypes.shortest(np.float32(p)) for p in parameters or (0, 0, 0))
    if kernel_type == "RBF":
        distances = row_distances(x, stored("vectors", vectors, "constant"), squared=True)
        return ops.exp(ops.multiply(distances, -gamma))
    if kernel_type not in ("LINEAR", "POLY", "SIGMOID"):
        raise Unsupported(f"kernel_type = {kernel_type}")
    products = ops.matmul(x, stored("vectors", np.ascontiguousarray(vectors.T), "constant"))
    if kernel_type == "LINEAR":
        return products
    products = ops.multiply(products, gamma)
    products = ops.add(products, shift) if shift else products
    return ops.power(products, degree) if kernel_type == "POLY" else ops.tanh(products)


@reads("ai.onnx.ml.SVMRegressor")
def _read_svm_regressor(
    x: Abstract,
    *,
    kernel_type: str,
    n_supports: int,
    one_class: int,
    post_transform: str,
    coefficients: Floats = (),
    kernel_params: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
) -> Abstract:
    x = rows_of(x)
    if n_supports:
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        x = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _affine(x, matrix(coefficients, 1, "coefficients"), rho[:1])
    if one_class:
        scores = ops.where(ops.greater(scores, 0), np.float32(1), np.float32(-1))
    return transformed(scores, post_transform)


def _by_pairs(coefficients: Floats, counts: Sequence[int]) -> np.ndarray:
    """Return a row for each pair of classes. LIBSVM has one for each rival of a vector's class."""
    packed = matrix(coefficients, len(counts) - 1, "coefficients")
    rules.require(packed.shape[1] == sum(counts), "needs coefficients for each support vector")
    owners = np.repeat(np.arange(len(counts)), counts)
    first, second = np.triu_indices(len(counts), 1)
    of_second = np.where(owners == second[:, None], packed[first], 0)
    return np.where(owners == first[:, None], packed[second - 1], of_second)


@reads("ai.onnx.ml.SVMClassifier")
def _read_svm_classifier(
    x: Abstract,
    *,
    kernel_type: str,
    post_transform: str,
    classlabels_ints: Sequence[int] | None = None,
    classlabels_strings: Sequence[str] | None = None,
    coefficients: Floats = (),
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats = (),
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
) -> list[Abstract]:
    labels, x = one_of("labels", ints=classlabels_ints, strings=classlabels_strings), rows_of(x)
    if not any(vectors_per_class):
        rows = matrix(coefficients, len(labels), "coefficients")
        scores = _affine(x, rows, [*rho[:1]] * len(labels))
        return [labelled(ops.argmax(scores), labels), transformed(scores, post_transform)]
    is_counted = len(vectors_per_class) == len(labels) and min(vectors_per_class) >= 0
    rules.require(is_counted, "needs a number of vectors for each class")
    vectors = matrix(support_vectors, sum(vectors_per_class), "support_vectors")
    kernels = _kernel(x, vectors, kernel_type, kernel_params)
    scores = _affine(kernels, _by_pairs(coefficients, vectors_per_class), rho, "constant")
    winners = labelled(pairwise_winner(scores), labels)
    if prob_a or prob_b:
        slopes = stored("slopes", np.array(prob_a, dtypes.F32), "constant")
        offsets = stored("offsets", np.array(prob_b, dtypes.F32), "constant")
        scores = pairwise_probabilities(scores, slopes, offsets)
    elif len(labels) == 2:
        return [winners, for_both_classes(scores, post_transform, is_probability=False)]
    return [winners, transformed(scores, post_transform)]


@writes(pairwise_probabilities)
def _write_coupling(out: Emitter, scores: Abstract, **platt: Abstract) -> Any:
    """Only SVMClassifier couples probabilities. It gets one unit vector for each pair."""
    slopes, offsets = (elements_of(out, t, "a pair's slope and offset") for t in platt.values())
    count, pairs = class_count(scores), len(slopes)
    rivals = np.triu_indices(count, 1)[1]
    _, probabilities = out.node(
        "ai.onnx.ml.SVMClassifier",
        ops.cast(scores, dtypes.F32),
        outputs=2,
        classlabels_ints=list(range(count)),
        vectors_per_class=list(range(count))[::-1],
        support_vectors=np.eye(pairs).ravel().tolist(),
        coefficients=np.eye(count - 1)[:, rivals - 1].ravel().tolist(),
        kernel_params=[0.0] * 3,
        rho=[0.0] * pairs,
        prob_a=slopes.tolist(),
        prob_b=offsets.tolist(),
    )
    return ops.cast(out.typed(probabilities, dtypes.F32, (scores.shape[0], count)), scores.dtype)
