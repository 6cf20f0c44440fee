"""Manifolds as Eshkol values.

The value is a record of a registered name and its parameters. A curvature in it can be a tensor,
which differentiation and compilation then find as they find any other.
"""

from __future__ import annotations

import inspect
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from eshkol_lang.data import List, Record, Symbol, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, tagged
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.transforms.lifting import array_of
from eshkol_lang.transforms.points import is_numeric
from eshkol_port import registry
from eshkol_port.protocols import Manifold

_TYPE = "Manifold"

narrow_type: ContextVar[dtypes.DType | None] = ContextVar("narrow_type", default=None)
"""The 16-bit type in which the points now computed in float32 will be stored, if they will."""


@contextmanager
def stored_as(dtype: dtypes.DType) -> Iterator[None]:
    """Have manifolds allow for the rounding of their points to `dtype`."""
    token = narrow_type.set(dtype if dtypes.accumulator(dtype) != dtype else narrow_type.get())
    try:
        yield
    finally:
        narrow_type.reset(token)


def manifold_value(name: str, *parameters: Any) -> Record:
    return Record({"name": Symbol(name), "parameters": make_list(parameters)}, _TYPE, is_typed=True)


def is_manifold(value: Any) -> bool:
    return isinstance(value, Record) and value.name == _TYPE


def describe(value: Any) -> tuple[str, list[Any]]:
    """Return what is fixed about a manifold as text, and the numbers and tensors that are not."""
    variables: list[Any] = []

    def fixed(part: Any) -> Any:
        if is_manifold(part):
            return {part.fields["name"].name: [*map(fixed, part.fields["parameters"])]}
        if isinstance(part, List):
            return [*map(fixed, part)]
        if type(part) is int:
            return part
        if not is_numeric(part):
            raise EshkolError("wrong-type", f"a manifold cannot have the parameter {mention(part)}")
        variables.append(part)
        return None

    if not is_manifold(value):
        hint = "make one with poincare-ball, sphere or the like, from eshkol/geometry"
        raise EshkolError("wrong-type", f"expected a manifold, got {mention(value)}", hint=hint)
    return json.dumps(fixed(value)), variables


def kind_of(description: str) -> Any:
    """Return the class of the manifold that `describe` gave."""
    return registry.installed().find("manifold", *json.loads(description)).load()


def build(description: str, arrays: Sequence[Any]) -> Manifold:
    """Return the manifold that `describe` gave, with `arrays` for its variables."""
    return _built(json.loads(description), iter(arrays))


def _built(part: Any, arrays: Iterator[Any]) -> Any:
    if isinstance(part, dict):
        ((name, parameters),) = part.items()
        kind, arguments = (
            registry.installed().find("manifold", name).load(),
            _built(parameters, arrays),
        )
        try:
            inspect.signature(kind).bind(*arguments)
        except TypeError as error:
            raise EshkolError(
                "arity", f"the manifold {name} got wrong parameters: {error}"
            ) from None
        return kind(*arguments)
    if isinstance(part, list):
        return tuple(_built(each, arrays) for each in part)
    return next(arrays) if part is None else part


def check_parameters(value: Any) -> None:
    """Refuse a wrong curvature where it was written, and not where it is first used."""
    description, variables = describe(value)
    arrays = [tagged.bare(array_of(x)) for x in variables]
    if not any(isinstance(array, Abstract) for array in arrays):
        build(description, arrays)


def from_value(value: Any) -> Manifold:
    description, variables = describe(value)
    return build(description, [tagged.resolved(array_of(x)) for x in variables])
