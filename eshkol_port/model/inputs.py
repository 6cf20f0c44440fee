"""A model's inputs, and the check that arrays fit them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_lang.signatures.bindings import Bindings
from eshkol_lang.signatures.patterns import TensorPattern
from eshkol_lang.tensors import dtypes
from eshkol_port._arguments import require
from eshkol_port.model.foreign import from_pytorch


@dataclass(frozen=True)
class Input:
    """A parameter of `forward`, under the name that it has outside.

    `wrappers` may hold "Optional" and "List", and `pattern` is then that of the tensors inside.
    """

    name: str
    pattern: TensorPattern | None
    wrappers: tuple[str, ...] = ()

    @property
    def type(self) -> str | None:
        words = [*map(_WORDS.__getitem__, self.wrappers)]
        return " ".join([*words, self.pattern.text]) if self.pattern else None

    def __str__(self) -> str:
        return f"{self.name} ({self.type})" if self.pattern else self.name


_WORDS = {"Optional": "optional", "List": "list of"}


def prepare(inputs: Sequence[Input], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays in the model's own dtypes, having checked their names and shapes."""
    arrays = converted(inputs, given)
    sizes = Bindings()
    for each in inputs:
        for array in jax.tree.leaves(arrays[each.name]):
            if each.pattern:
                each.pattern.check(f"the input {each.name}", array, sizes)
    return arrays


class Gate:
    """It prepares inputs, and lets arrays of types that have passed before go by unchecked."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self._inputs, self._passed = inputs, set[Hashable]()

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any]:
        is_plain = type(given) is dict and all(type(x) is np.ndarray for x in given.values())
        types = tuple((name, x.dtype, x.shape) for name, x in given.items()) if is_plain else None
        if types in self._passed:
            return given  # type: ignore[return-value]
        arrays = prepare(self._inputs, given)
        if is_plain and arrays.keys() == given.keys() and all(given[n] is arrays[n] for n in given):
            self._passed.add(types)
        return arrays


def converted(inputs: Sequence[Input], given: Mapping[str, Any]) -> dict[str, Any]:
    names = [each.name for each in inputs]
    if not isinstance(given, Mapping):
        raise EshkolError("input", f"a model takes a dict of arrays, keyed {listing(names)}")
    given = gathered(inputs, _without_maps(given))
    unknown = [name for name in given if name not in names]
    if missing := [each for each in inputs if each.name not in given]:
        subject = (
            f"the inputs {listing(missing)} are" if missing[1:] else f"the input {missing[0]} is"
        )
        raise EshkolError("input", f"{subject} missing", hint=f"the arrays given: {listing(given)}")
    if unknown:
        hint = did_you_mean(str(unknown[0]), names) or f"its inputs: {listing(names)}"
        raise EshkolError("input", f"the model has no input {listing(unknown)}", hint=hint)
    return {each.name: _as_declared(each, given[each.name]) for each in inputs}


def _without_maps(given: Mapping[str, Any]) -> dict[str, Any]:
    """A dict stands for the two inputs `NAME.keys` and `NAME.values`."""
    values: dict[str, Any] = {}
    for name, value in given.items():
        if isinstance(value, Mapping):
            values |= {f"{name}.keys": list(value), f"{name}.values": list(value.values())}
        else:
            values[name] = value
    return values


def flattened(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return only arrays, as a file holds them: a list's as `NAME.0` and so on, and no None."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, list):
            flat |= {f"{name}.{position}": item for position, item in enumerate(value)}
        elif value is not None:
            flat[name] = value
    return flat


def gathered(inputs: Sequence[Input], given: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flattened`."""
    values = dict(given)
    for each in inputs:
        if each.wrappers and each.name not in values:
            keys = takewhile(values.__contains__, (f"{each.name}.{n}" for n in count()))
            items = [values.pop(key) for key in keys] if "List" in each.wrappers else []
            values[each.name] = items or (None if "Optional" in each.wrappers else [])
    return values


def _as_declared(expected: Input, value: Any) -> Any:
    if value is None and "Optional" in expected.wrappers:
        return None
    if "List" not in expected.wrappers:
        return _in_dtype(expected, value)
    if not isinstance(value, list | tuple) and not np.ndim(value):
        raise EshkolError("input", f"the input {expected.name} must be a list of arrays")
    return [_in_dtype(expected, item) for item in value]


def _as_strings(subject: str, value: Any) -> np.ndarray:
    array = np.asarray(value, object)
    try:
        texts = [x.decode() if isinstance(x, bytes) else x for x in array.flat]
    except UnicodeDecodeError:
        raise EshkolError("input", f"{subject} holds bytes that are not UTF-8") from None
    if not all(isinstance(text, str) for text in texts):
        raise EshkolError("input", f"{subject} must hold strings")
    return np.array(texts, dtypes.STRING).reshape(array.shape)


def as_numbers(name: str, value: Any) -> Any:
    """Return `value` as an array of a dtype that Eshkol has."""
    try:
        array = value if isinstance(value, jax.Array) else np.asarray(from_pytorch(name, value))
    except ValueError:
        raise EshkolError("input", f"the rows of {name} differ in length") from None
    if not dtypes.is_supported(array.dtype):
        raise EshkolError("input", f"{name} must hold numbers, but has the dtype {array.dtype}")
    return array


def _in_dtype(expected: Input, value: Any) -> Any:
    subject = f"the input {expected.name}"
    if expected.pattern and expected.pattern.dtype == dtypes.STRING:
        return _as_strings(subject, value)
    array = as_numbers(subject, value)
    declared = (expected.pattern and expected.pattern.dtype) or array.dtype
    if array.dtype == (dtype := dtypes.in_effect(declared)):
        return array
    name = dtypes.name_of(declared)
    if dtypes.is_float(array.dtype) and not dtypes.is_float(dtype):
        message = f"{subject} must be {name}, got {dtypes.name_of(array.dtype)}"
        raise EshkolError("input", message, hint=f"convert it with astype('{declared}')")
    if isinstance(array, jax.core.Tracer):
        if dtypes.is_integer(dtype) and dtype.itemsize < 4 and not np.can_cast(array.dtype, dtype):
            message = f"{subject} must be {name}: under JAX, no one could check that it fits"
            raise EshkolError("input", message, hint=f"convert it with astype('{declared}')")
        return array.astype(dtype)
    array = np.asarray(array)
    with np.errstate(over="ignore"):
        result = array.astype(dtype)
    lost = ~np.isfinite(result) & np.isfinite(array) if dtypes.is_float(dtype) else result != array
    if lost.any():
        message = f"{subject} holds {array[lost][0]}, which does not fit in {dtypes.name_of(dtype)}"
        raise EshkolError("input", message, hint=None if dtype == declared else "turn on JAX's x64")
    return result


def as_key(key: Any) -> jax.Array:
    """Return our key, which is two words, for one key of any of JAX's generators."""
    try:
        words: Any = jax.random.key_data(key)
    except (TypeError, ValueError):
        words = None
    require(np.ndim(words) == 1, "key", "one key of JAX", key, "make one with jax.random.key(seed)")
    return words if words.shape == (2,) else jax.random.bits(key, (2,), np.uint32)
