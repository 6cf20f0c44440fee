"""Tensor types, such as `(Tensor f32 [batch 384])`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import List, Scalar, Unknown
from eshkol_lang.errors import Span
from eshkol_lang.signatures.bindings import Bindings, Computed, Violation, agree
from eshkol_lang.syntax.forms import Name
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.sizes import Shape, show_shape


@dataclass(frozen=True)
class Axes:
    """Any number of axes, which a variable names or an expression gives."""

    source: Name | Computed


Extent = int | Name | Computed | Axes | EllipsisType | None


def is_many(extent: Extent) -> bool:
    return extent is ... or isinstance(extent, Axes)


@dataclass(frozen=True)
class TensorPattern:
    """A `dtype` or `shape` of None admits any. So does an extent of None, and `...` any number.

    `element` is the variable or the expression that stands in place of a dtype.
    """

    dtype: dtypes.DType | None
    shape: tuple[Extent, ...] | None
    text: str
    span: Span | None
    element: Name | Computed | None = None

    def plain(self) -> TensorPattern:
        """Return what it says without running anything: numbers, names, None and `...`."""
        shape = self.shape and tuple(
            ... if is_many(each) else None if isinstance(each, Computed) else each
            for each in self.shape
        )
        return replace(self, shape=shape, element=None)

    def names(self) -> Iterator[Name]:
        parts = (each.source if isinstance(each, Axes) else each for each in self.shape or ())
        return (part for part in (self.element, *parts) if isinstance(part, Name))

    def extents(self, rank: int) -> tuple[Extent, ...]:
        """Return the shape with its `...` spelled out for `rank`."""
        shape = (...,) if self.shape is None else self.shape
        if ... not in shape:
            return shape
        at = shape.index(...)
        return (*shape[:at], *[None] * (rank - len(shape) + 1), *shape[at + 1 :])

    def check(self, subject: str, array: Any, found: Bindings, *, is_result: bool = False) -> None:
        """Raise unless `array` fits. In a result, `...` is what those of the arguments make."""
        dtype, shape = dtypes.in_effect(array.dtype), tuple(array.shape)

        def misfit(is_dtype: bool, because: str = "") -> Violation:
            got = dtypes.name_of(array.dtype) if is_dtype else f"shape {show_shape(shape)}"
            code = "dtype-mismatch" if is_dtype else "shape-mismatch"
            return Violation(code, f"{subject} must be {self.text}, got {got}{because}")

        def settle(part: Name | Computed, value: Any) -> None:
            is_dtype = value is dtype
            if isinstance(part, Computed):
                expected = _computed(part, found, value)
                origin = ""
            else:
                source = f" in {subject}, which is {dtypes.name_of(dtype)} {show_shape(shape)}"
                expected, origin = found.values.setdefault(part.identifier, (value, source))
            if not agree(expected, value):
                raise misfit(is_dtype, f", but {part.text} is {_spelled(expected)}{origin}")

        if self.dtype and dtypes.in_effect(self.dtype) != dtype:
            raise misfit(True)
        if (pairs := self._paired(shape)) is None:
            raise misfit(False)
        whole: list[tuple[Extent, Any]] = [(self.element, dtype), *pairs]
        for extent, value in whole:
            part = extent.source if isinstance(extent, Axes) else extent
            if isinstance(part, int) and not agree(part, value):
                raise misfit(False)
            if isinstance(part, Name):
                settle(part, value)
            elif isinstance(part, Computed):
                found.deferred.append(lambda part=part, value=value: settle(part, value))  # type: ignore[misc]
            elif part is ... and len(pairs) > 1 and not is_result:
                found.batches.append(value)
            elif part is ... and len(pairs) > 1 and not agree(batch := _batch(found, value), value):
                raise misfit(False, f", but ... is {show_shape(batch)} in the arguments")

    def _paired(self, shape: Shape) -> list[tuple[Extent, Any]] | None:
        """Return each extent with its size, or with its shape if it stands for many."""
        extents = (...,) if self.shape is None else self.shape
        values: list[Any] = list(shape)
        if (at := next((n for n, each in enumerate(extents) if is_many(each)), None)) is not None:
            end = at + len(shape) - len(extents) + 1
            values[at:end] = [shape[at:end]] if end >= at else []
        fits = len(values) == len(extents) and len(shape) >= len(extents) - (at is not None)
        return list(zip(extents, values, strict=True)) if fits else None


def _batch(found: Bindings, otherwise: Shape) -> Shape:
    with suppress(rules.Mismatch):
        return rules.broadcast(*found.batches) if found.batches else otherwise
    return otherwise


def as_binding(value: Any) -> Any:
    """Return an Eshkol value as a size, a shape or a dtype, or None if it is none."""
    if isinstance(value, List):
        shape = tuple(value)
        return shape if all(type(size) in (int, sizes.Size) for size in shape) else None
    if isinstance(value, dtypes.DType):
        return dtypes.in_effect(value)
    return value if type(value) in (int, sizes.Size) else None


def kind_of(binding: Any) -> str:
    return {int: "size", sizes.Size: "size", tuple: "shape"}.get(type(binding), "dtype")


def _computed(expression: Computed, found: Bindings, actual: Any) -> Any:
    value = found.compute(expression)
    parts = list(value) if isinstance(value, List) else [value]
    if any(isinstance(each, Unknown) for each in parts):
        return actual
    if (checker := places.inspector.get()) and any(isinstance(each, Scalar) for each in parts):
        checker.findings.skip(f"that a size is {expression.text}")
        return actual
    if (expected := as_binding(value)) is None or kind_of(expected) != kind_of(actual):
        message = f"{expression.text} must give a {kind_of(actual)}, got {mention(value)}"
        raise Violation("wrong-type", message)
    return expected


def _spelled(binding: Any) -> str:
    if isinstance(binding, tuple):
        return show_shape(binding)
    return dtypes.name_of(binding) if isinstance(binding, dtypes.DType) else str(binding)
