"""What a C function takes and gives. Axes before those that it declares are mapped over."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import wrong_count
from eshkol_lang.signatures.patterns import TensorPattern
from eshkol_lang.syntax.forms import Name
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import Numbers
from eshkol_lang.tensors.sizes import Dim, Shape, show_shape


@dataclass(frozen=True)
class Signature:
    """Without types, floats are float32, any shape goes, and the result is like the first."""

    inputs: Sequence[TensorPattern] | None
    output: TensorPattern | None

    def unknown_sizes(self) -> list[str]:
        known = {size for each in self.inputs or () for size in _sizes(each)}
        wanted = _sizes(self.output) if self.output else []
        return [size for size in wanted if isinstance(size, str) and size not in known]

    def arrays(self, name: str, operands: Sequence[Any]) -> list[Any]:
        """Return the operands as arrays. Only a number changes its dtype to fit."""
        wanted = len(self.inputs) if self.inputs else max(1, len(operands))
        if len(operands) != wanted:
            raise wrong_count(name, wanted, wanted, len(operands))
        arrays = []
        for number, x in enumerate(operands):
            declared = self.inputs[number].dtype if self.inputs else None
            if declared is None:
                declared = dtypes.F32 if isinstance(x, Numbers) else _untyped(x).dtype
            if isinstance(x, Numbers):
                if not dtypes.is_inexact(declared) and x.natural_dtype.kind in "fc":
                    raise _misfit(name, number, declared, "an inexact number")
                x = as_array(x, dtypes.in_effect(declared))
            elif dtypes.in_effect(x.dtype) != dtypes.in_effect(declared):
                raise _misfit(name, number, declared, dtypes.name_of(x.dtype))
            arrays.append(x)
        return arrays

    def layout(self, arrays: Sequence[Any]) -> tuple[Shape, tuple[TensorType, ...], TensorType]:
        """Return the sizes that are mapped over, and the types that one call takes and gives."""
        if self.inputs is None or self.output is None:
            return (), tuple(map(_untyped, arrays)), _untyped(arrays[0])
        bound: dict[str, Dim] = {}
        leading = []
        for x, pattern in zip(arrays, self.inputs, strict=True):
            mapped = x.ndim - len(sizes := _sizes(pattern))
            rules.require(mapped >= 0, f"needs {pattern.text}, got {show_shape(x.shape)}")
            leading.append(x.shape[:mapped])
            for size, found in zip(sizes, x.shape[mapped:], strict=True):
                known = size if isinstance(size, int) else bound.setdefault(size, found)
                rules.unify(known, found, f"sizes for {pattern.text}")

        def filled(pattern: TensorPattern) -> TensorType:
            shape = (size if isinstance(size, int) else bound[size] for size in _sizes(pattern))
            return TensorType(np.dtype(pattern.dtype), tuple(shape))

        return rules.broadcast(*leading), tuple(map(filled, self.inputs)), filled(self.output)


def _untyped(x: Any) -> TensorType:
    return TensorType(dtypes.F32 if dtypes.is_float(x.dtype) else x.dtype, tuple(x.shape))


def _misfit(name: str, number: int, wanted: dtypes.DType, got: str) -> EshkolError:
    message = f"argument {number + 1} of {name} must be {dtypes.name_of(wanted)}, got {got}"
    return EshkolError("dtype-mismatch", message, hint="convert it with cast, or declare its type")


def _sizes(pattern: TensorPattern) -> list[int | str]:
    """The first `?` of each type is one size, the second another, and so on."""
    unnamed = count(1)
    return [
        size
        if isinstance(size, int)
        else size.text
        if isinstance(size, Name)
        else f"? {next(unnamed)}"
        for size in pattern.shape or ()
    ]
