"""Scaling, filling in, selecting and encoding features."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.ml import ops as ml
from eshkol_onnx_ops.ml.common import DOMAIN, constant, elements_of, one_of
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, stored, writes

Floats = Sequence[float] | None
Ints = Sequence[int] | None
Strings = Sequence[str] | None

_KINDS = {dtypes.STRING: "string", dtypes.I64: "int64", dtypes.F32: "float"}


def _per_feature(name: str, values: np.ndarray, x: Abstract) -> Abstract:
    if len(values) == 1:
        return literal(values[0])
    fits = x.ndim and not sizes.differ(x.shape[-1], len(values))
    rules.require(fits, f"needs one {name}, or one for each feature")
    return stored(name, values, "constant")


@reads("ai.onnx.ml.Scaler")
def _read_scaler(x: Abstract, *, offset: Floats = None, scale: Floats = None) -> Abstract:
    y = ops.cast(x, dtypes.F64 if x.dtype == dtypes.F64 else dtypes.F32)
    if offset and any(offset):
        y = ops.subtract(y, _per_feature("offset", np.array(offset, y.dtype), x))
    if scale and set(scale) != {1}:
        y = ops.multiply(y, _per_feature("scale", np.array(scale, y.dtype), x))
    return ops.cast(y, dtypes.F32)


@reads("ai.onnx.ml.Normalizer")
def _read_normalizer(x: Abstract, *, norm: str) -> Abstract:
    rules.require(x.ndim in (1, 2), "needs a row, or a matrix of rows")
    floats = ops.cast(x, dtypes.F64 if x.dtype == dtypes.F64 else dtypes.F32)
    return ops.cast(ml.normalize_rows(floats, norm.lower()), dtypes.F32)


@reads("ai.onnx.ml.Imputer")
def _read_imputer(
    x: Abstract,
    *,
    replaced_value_float: float,
    replaced_value_int64: int,
    imputed_value_floats: Floats = None,
    imputed_value_int64s: Ints = None,
) -> Abstract:
    values = one_of("imputed values", floats=imputed_value_floats, ints=imputed_value_int64s)
    is_float = dtypes.is_float(x.dtype)
    rules.require(is_float == dtypes.is_float(values.dtype), "needs values of its input's kind")
    missing = replaced_value_float if is_float else replaced_value_int64
    is_missing = ops.is_nan(x) if math.isnan(missing) else ops.equal(x, missing)
    return ops.where(is_missing, _per_feature("fill", values.astype(x.dtype), x), x)


@reads("ai.onnx.ml.Binarizer")
def _read_binarizer(x: Abstract, *, threshold: float) -> Abstract:
    floats = x if dtypes.is_float(x.dtype) else ops.cast(x, dtypes.F64)
    return ops.cast(ops.greater(floats, threshold), x.dtype)


@reads("ai.onnx.ml.ArrayFeatureExtractor")
def _read_extractor(x: Abstract, indices: Abstract) -> Abstract:
    chosen = ops.gather(x, ops.reshape(indices, [sizes.product(indices.shape)]), axis=-1)
    return ops.unsqueeze(chosen, 0) if x.ndim == 1 else chosen


@reads("ai.onnx.ml.FeatureVectorizer")
def _read_vectorizer(*tensors: Abstract, inputdimensions: Sequence[int] = ()) -> Abstract:
    rules.require(len(inputdimensions) == len(tensors), "needs a size for each input")
    parts = []
    for x, width in zip(tensors, inputdimensions, strict=True):
        shape = (1, *x.shape) if x.ndim < 2 else x.shape
        rows = ops.cast(ops.reshape(x, [shape[0], sizes.product(shape[1:])]), dtypes.F32)
        lacking = width - rows.shape[1]
        parts.append(rows if lacking == 0 else ops.pad(rows, [(0, 0), (0, lacking)]))
    return ops.concat(parts, 1)


@reads("ai.onnx.ml.OneHotEncoder")
def _read_one_hot(
    x: Abstract, *, zeros: int, cats_int64s: Ints = None, cats_strings: Strings = None
) -> Abstract:
    categories = one_of("categories", ints=cats_int64s, strings=cats_strings)
    keys = x if x.dtype == dtypes.STRING else ops.cast(x, dtypes.I64)
    return ml.indicators(keys, constant("categories", categories), strict=not zeros)


@writes(ml.indicators)
def _write_one_hot(out: Emitter, x: Abstract, categories: Abstract, strict: bool) -> Any:
    known = elements_of(out, categories, "the categories of indicators")
    if x.dtype not in (dtypes.STRING, dtypes.I64):  # OneHotEncoder would cut floats to integers.
        places = np.arange(len(known))
        x, known = ml.look_up(x, categories, places, np.array(-1)), places
    attribute: dict[str, Any] = {f"cats_{_KINDS[known.dtype]}s": known.tolist()}
    return out.node("ai.onnx.ml.OneHotEncoder", x, zeros=int(not strict), **attribute)


def _mapped(x: Abstract, keys: np.ndarray, values: np.ndarray, default: Any) -> Abstract:
    rules.require(x.dtype == keys.dtype, "needs keys of its input's type")
    tables = constant("keys", keys), constant("values", values)
    return ml.look_up(x, *tables, literal(np.array(default, values.dtype).reshape(())))


@reads("ai.onnx.ml.CategoryMapper")
def _read_mapper(
    x: Abstract,
    *,
    default_int64: int,
    default_string: str,
    cats_int64s: Sequence[int] = (),
    cats_strings: Sequence[str] = (),
) -> Abstract:
    numbers, texts = np.array(cats_int64s, dtypes.I64), np.array(cats_strings, dtypes.STRING)
    if x.dtype == dtypes.STRING:
        return _mapped(x, texts, numbers, default_int64)
    return _mapped(x, numbers, texts, default_string)


@reads("ai.onnx.ml.LabelEncoder")
def _read_old_encoder(
    x: Abstract, *, default_int64: int, default_string: str, classes_strings: Sequence[str] = ()
) -> Abstract:
    return _read_mapper(
        x,
        default_int64=default_int64,
        default_string=default_string,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
    )


@reads("ai.onnx.ml.LabelEncoder", since=2)
def _read_encoder(
    x: Abstract,
    *,
    opset: int,
    default_int64: int,
    default_float: float,
    default_string: str,
    default_tensor: np.ndarray | None = None,
    keys_int64s: Ints = None,
    keys_floats: Floats = None,
    keys_strings: Strings = None,
    keys_tensor: np.ndarray | None = None,
    values_int64s: Ints = None,
    values_floats: Floats = None,
    values_strings: Strings = None,
    values_tensor: np.ndarray | None = None,
) -> Abstract:
    keys = one_of(
        "keys", ints=keys_int64s, floats=keys_floats, strings=keys_strings, tensor=keys_tensor
    )
    values = one_of(
        "values",
        ints=values_int64s,
        floats=values_floats,
        strings=values_strings,
        tensor=values_tensor,
    )
    default: Any = {"T": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    if default_tensor is not None:
        is_value = default_tensor.size == 1 and default_tensor.dtype == values.dtype
        rules.require(is_value, "needs a default_tensor of one value, of its values' type")
        default = default_tensor
    if opset < 4:  # Later versions say that the last of equal keys counts. Runtimes took the first.
        firsts = np.sort(np.unique(keys, return_index=True)[1])
        rules.require(len(keys) == len(values), "needs a value for each key")
        keys, values = keys[firsts], values[firsts]
    return _mapped(x, keys, values, default)


@writes(ml.look_up)
def _write_encoder(out: Emitter, x: Abstract, **tables: Abstract) -> Any:
    keys, values, default = (elements_of(out, t, "the tables of look-up") for t in tables.values())
    lasts = np.sort(len(keys) - 1 - np.unique(keys[::-1], return_index=True)[1])
    keys, values = keys[lasts], values[lasts]  # ONNX Runtime would take the first of equal keys.
    if keys.dtype not in _KINDS:  # ONNX Runtime has few pairs of the other types.
        keys = keys.astype(dtypes.F64 if dtypes.is_float(keys.dtype) else dtypes.I64)
        x = ops.cast(x, keys.dtype)
    is_direct = keys.dtype in _KINDS and values.dtype in _KINDS
    results = values if is_direct else np.arange(len(keys))
    kind = _KINDS[results.dtype]
    attributes: dict[str, Any] = {f"values_{kind}s": results.tolist()}
    attributes[f"default_{kind}"] = default.item() if is_direct else len(keys)
    if keys.dtype in _KINDS:
        attributes[f"keys_{_KINDS[keys.dtype]}s"] = keys.tolist()
    else:
        attributes["keys_tensor"] = keys
    out.needs_domain(DOMAIN, 4 if dtypes.is_float(keys.dtype) else 2)  # From 4, any NaN matches.
    found = out.node("ai.onnx.ml.LabelEncoder", x, **attributes)
    if is_direct:
        return found
    return out.node("Gather", literal(np.concatenate([values, default.reshape(1)])), found)


@reads("ai.onnx.ml.ZipMap")
def _read_zip_map(
    x: Abstract, *, classlabels_int64s: Ints = None, classlabels_strings: Strings = None
) -> Abstract:
    labels = one_of("labels", ints=classlabels_int64s, strings=classlabels_strings)
    return ml.label_columns(ops.unsqueeze(x, 0) if x.ndim == 1 else x, labels.tolist())


@writes(ml.label_columns)
def _write_zip_map(out: Emitter, x: Abstract, labels: Sequence[Any]) -> Any:
    kind = "strings" if isinstance(labels[0], str) else "int64s"
    attribute: dict[str, Any] = {f"classlabels_{kind}": list(labels)}
    return out.node("ai.onnx.ml.ZipMap", ops.cast(x, dtypes.F32), **attribute)


@reads("com.microsoft.CDist", fixed=(1,))
def _read_distances(a: Abstract, b: Abstract, *, metric: str = "sqeuclidean") -> Abstract:
    if metric not in ("euclidean", "sqeuclidean"):
        raise Unsupported(f"metric = {metric}")
    return ml.row_distances(a, b, squared=metric == "sqeuclidean")


@writes(ml.row_distances)
def _write_distances(out: Emitter, a: Abstract, b: Abstract, squared: bool) -> Any:
    # One product is fast, and float64 has the digits that it cancels.
    left, right = ops.cast(a, dtypes.F64), ops.transpose(ops.cast(b, dtypes.F64))
    lengths = ops.add(
        ops.sum_(ops.square(left), 1, keepdim=True), ops.sum_(ops.square(right), 0, keepdim=True)
    )
    total = ops.maximum(ops.subtract(lengths, ops.multiply(ops.matmul(left, right), 2)), 0)
    return ops.cast(total if squared else ops.sqrt(total), a.dtype)
