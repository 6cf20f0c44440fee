"""What the rows of `ai.onnx.ml` share: tables of attributes, labels, and transforms of scores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.inference import LITERAL_LIMIT
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.ml.ops import approximate_probit, softmax_nonzero
from eshkol_onnx_ops.table import Emitter, Unsupported, stored

DOMAIN = "ai.onnx.ml"

TRANSFORMS: dict[str, Callable[[Abstract], Abstract]] = {
    "NONE": lambda scores: scores,
    "SOFTMAX": ops.softmax,
    "LOGISTIC": ops.sigmoid,
    "SOFTMAX_ZERO": softmax_nonzero,
    "PROBIT": approximate_probit,
}
"""In the order of TreeEnsemble's codes."""


def transformed(scores: Abstract, post_transform: str) -> Abstract:
    if post_transform not in TRANSFORMS:
        raise Unsupported(f"post_transform = {post_transform}")
    return TRANSFORMS[post_transform](scores)


def for_both_classes(score: Abstract, post_transform: str, *, is_probability: bool) -> Abstract:
    """Return the transformed scores of two classes, given a column of the second one's."""
    if post_transform not in ("NONE", "LOGISTIC"):
        raise Unsupported(f"post_transform = {post_transform} for two classes with one score")
    if is_probability and post_transform == "NONE":
        return ops.concat([ops.subtract(1, score), score], 1)
    return transformed(ops.concat([ops.negate(score), score], 1), post_transform)


def exceeds(score: Abstract, bound: float) -> Abstract:
    """Return the index of one of two classes, given a column of the second one's scores."""
    return ops.cast(ops.greater(ops.squeeze(score, 1), bound), dtypes.I64)


def rows_of(x: Abstract, dtype: dtypes.DType = dtypes.F32) -> Abstract:
    rules.require(x.ndim in (1, 2), "needs a row, or a matrix of rows")
    return ops.cast(ops.unsqueeze(x, 0) if x.ndim == 1 else x, dtype)


def constant(name: str, array: np.ndarray) -> Abstract:
    """Return a table that is in the source if it is short, and otherwise among the weights."""
    return literal(array) if array.size <= LITERAL_LIMIT else stored(name, array, "constant")


def one_of(what: str, **options: Any) -> np.ndarray:
    """Return the one attribute that is given, of those named for their kinds of element."""
    kinds = {"ints": dtypes.I64, "floats": dtypes.F32, "strings": dtypes.STRING}
    given = [np.asarray(v, kinds.get(kind)) for kind, v in options.items() if v is not None]
    given = [array.ravel() for array in given if array.size]
    rules.require(len(given) == 1, f"needs exactly one list of {what}")
    return given[0]


def labelled(indices: Abstract, labels: np.ndarray) -> Abstract:
    if labels.tolist() == list(range(len(labels))):
        return indices
    return ops.gather(constant("labels", labels), indices)


def matrix(values: Sequence[float], rows: int, what: str) -> np.ndarray:
    fits = rows > 0 and len(values) > 0 and len(values) % rows == 0
    rules.require(fits, f"cannot cut {len(values)} {what} into {rows} rows")
    return np.array(values, dtypes.F32).reshape(rows, -1)


def elements_of(out: Emitter, table: Abstract, what: str) -> np.ndarray:
    """Return a table that ONNX takes as an attribute."""
    if (array := out.weight_array(table)) is None:
        message = f"ONNX needs {what} to be weights or constants, and not computed"
        raise EshkolError("unsupported", message)
    return array
