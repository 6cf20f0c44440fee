"""What a source's `weight` forms mean for the stored weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError, did_you_mean
from eshkol_lang.evaluator.procedures import is_number
from eshkol_lang.library.weights import Declaration
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import ARRAYS, TensorType, check_size
from eshkol_lang.tensors.sizes import show_shape


def paths_of(declaration: Declaration, weights: Iterable[str]) -> list[str]:
    path = declaration.path
    return [each for each in weights if fnmatchcase(each, path)] if "*" in path else [path]


def settle_weights(
    stored: Mapping[str, Any], declarations: Sequence[Declaration]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return every weight, the new ones included, and each one's role. A later role wins."""
    weights, declared = dict(stored), {}
    for declaration in declarations:
        shape = declaration.shape
        if not (paths := paths_of(declaration, weights)):
            raise _error(declaration, f"no weight matches {declaration.path}")
        for path in paths:
            if path not in weights:
                weights[path] = _initial(declaration, stored)
            if shape is not None and weights[path].shape != shape:
                actual = show_shape(weights[path].shape)
                message = f"{path} is declared as {show_shape(shape)}, but is {actual}"
                raise _error(declaration, message, "for a new weight, use a new path")
            if declaration.role == "trained" and not dtypes.is_float(weights[path].dtype):
                raise _error(declaration, f"{path} does not hold floats, so it cannot be trained")
            declared.update({path: declaration.role} if declaration.role else {})
    for path, array in weights.items():
        if not dtypes.is_supported(array.dtype) and array.dtype != dtypes.C64:
            raise EshkolError(
                "weights", f"the weight {path} has the unsupported dtype {array.dtype}"
            )
    roles = {p: "trained" if dtypes.is_float(a.dtype) else "constant" for p, a in weights.items()}
    return weights, roles | declared


def _initial(declaration: Declaration, stored: Mapping[str, Any]) -> Any:
    if declaration.init is None or declaration.shape is None:
        hint = did_you_mean(declaration.path, stored) or "a new weight needs a shape and an :init"
        raise _error(declaration, f"the weight {declaration.path} is not stored", hint)
    check_size(f"the weight {declaration.path}", TensorType(dtypes.F32, declaration.shape))
    value = declaration.initial_value()
    if is_number(value):
        return np.full(declaration.shape, float(value), dtypes.F32)
    if not isinstance(value, ARRAYS):
        raise _error(declaration, f":init must give a number or a tensor, got {mention(value)}")
    return value


def _error(declaration: Declaration, message: str, hint: str | None = None) -> EshkolError:
    return EshkolError("weights", message, span=declaration.span, hint=hint)
