"""Tensor types in signatures, such as `(Tensor f32 [batch 384])`, and the check of a call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

from eshkol_lang.errors import EshkolError, Span
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, starts_with, syntax_error
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.sizes import Dim

Extent = int | Name | EllipsisType | None


@dataclass(frozen=True)
class TensorPattern:
    """A `dtype` or `shape` of None admits any. So does an extent of None, and `...` any number."""

    dtype: dtypes.DType | None
    shape: tuple[Extent, ...] | None
    text: str
    span: Span | None

    def names(self) -> Iterator[Name]:
        return (extent for extent in self.shape or () if isinstance(extent, Name))

    def check(self, subject: str, array: Any, bound: dict[str, tuple[Dim, str]]) -> None:
        """Raise unless `array` fits. `bound` holds each named size, and what gave it its value."""
        if self.dtype and dtypes.in_effect(self.dtype) != dtypes.in_effect(array.dtype):
            got = dtypes.name_of(array.dtype)
            raise EshkolError("dtype-mismatch", f"{subject} must be {self.text}, got {got}")
        extents = self.extents(array.ndim)
        misfit = f"{subject} must be {self.text}, got shape {sizes.show_shape(array.shape)}"
        if len(extents) != array.ndim:
            raise EshkolError("shape-mismatch", misfit)
        for extent, size in zip(extents, array.shape, strict=True):
            if isinstance(extent, int) and sizes.differ(extent, size):
                raise EshkolError("shape-mismatch", misfit)
            if isinstance(extent, Name):
                known, origin = bound.setdefault(extent.text, (size, subject))
                if sizes.differ(known, size):
                    because = f", but {extent.text} is {known} in {origin}"
                    raise EshkolError("shape-mismatch", misfit + because)

    def extents(self, rank: int) -> tuple[Extent, ...]:
        """Return the shape with its `...` spelled out for `rank`."""
        shape = (...,) if self.shape is None else self.shape
        if ... not in shape:
            return shape
        at = shape.index(...)
        return (*shape[:at], *[None] * (rank - len(shape) + 1), *shape[at + 1 :])


def tensor_pattern(form: Form, *, is_checked: bool = True) -> TensorPattern | None:
    """Return the pattern that a type stands for, or None for a type that is not a tensor's.

    Unless `is_checked`, one with no `[shape]` is the public compiler's, and says nothing.
    """
    if not starts_with(form, "Tensor"):
        return None
    if not (is_checked or (isinstance(last := form.items[-1], Group) and last.opener == "[")):
        return None
    if len(form.items) != 3 or not isinstance(form.items[1], Name):
        raise syntax_error(form, "this tensor type is malformed", "write (Tensor f32 [batch 10])")
    _, element, dims = form.items
    assert isinstance(element, Name)
    dtype = dtypes.BY_NAME.get(element.text)
    if dtype is None and element.text.rstrip("0123456789") in ("f", "i", "u", "float", "int"):
        known = ", ".join(dtypes.BY_NAME)
        raise syntax_error(element, f"there is no dtype {element.text}", f"the dtypes: {known}")
    shape = None
    if isinstance(dims, Group) and dims.opener == "[":
        shape = tuple(map(_extent, dims.items))
        if shape.count(...) > 1:
            raise syntax_error(dims, "a shape can have only one ...")
    spelled = sizes.show_shape(map(_spell, (...,) if shape is None else shape))
    return TensorPattern(dtype, shape, f"{element.text} {spelled}", form.span)


def wrapped_pattern(form: Form) -> tuple[tuple[str, ...], TensorPattern] | None:
    """Return the pattern in a type like `(Optional (List (Tensor …)))`, and what is around it."""
    wrappers = []
    for wrapper in ("Optional", "List"):
        if starts_with(form, wrapper) and len(form.items) == 2:
            wrappers.append(wrapper)
            form = form.items[1]
    pattern = tensor_pattern(form, is_checked=False) if wrappers else None
    return (tuple(wrappers), pattern) if pattern else None


def patterns_within(name: str, form: Form, *, is_checked: bool) -> dict[str, TensorPattern]:
    """Return the pattern of each tensor that a parameter is or holds, by its dotted name.

    Tensors are held by a `(Record [field : Type] …)`, and by a `(List Type length)`.
    """
    if pattern := tensor_pattern(form, is_checked=is_checked):
        return {name: pattern}
    inner: list[tuple[object, Form]] = []
    match form:
        case Group(items=[Name(text="List"), item, Atom(value=int(length))]):
            inner = [(position, item) for position in range(length)]
        case Group(items=[Name(text="Record"), *fields]):
            typed = (each.items for each in fields if isinstance(each, Group) and each.items[2:])
            inner = [(field.text, type_) for field, _, type_, *_ in typed if type(field) is Name]
    found = (patterns_within(f"{name}.{key}", each, is_checked=False) for key, each in inner)
    return {path: pattern for patterns in found for path, pattern in patterns.items()}


def _extent(form: Form) -> Extent:
    if isinstance(form, Atom) and type(form.value) is int and form.value >= 0:
        return form.value
    if isinstance(form, Name):
        return ... if form.text == "..." else None if form.text in ("?", "_") else form
    raise syntax_error(form, "a size in a tensor type is a whole number, a name, ? or ...")


def _spell(extent: Extent) -> str:
    if isinstance(extent, Name):
        return extent.text
    return "?" if extent is None else "..." if extent is ... else str(extent)
