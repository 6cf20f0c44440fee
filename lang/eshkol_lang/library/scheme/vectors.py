"""Vectors. A tensor is one too: a numeric literal such as `#(1 2 3)` makes a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Tensor, Vector, make_list
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library import elements
from eshkol_lang.library.scheme import checks
from eshkol_lang.tensors import sizes

library = Library()


def _tensor(name: str, value: Any) -> Tensor:
    return checks.expect(name, "a vector", Tensor, value)


def _length(name: str, vector: Any) -> Any:
    if isinstance(vector, Vector):
        return len(vector.items)
    return sizes.product(elements.shape_of(_tensor(name, vector)))


def contents(name: str, vector: Any, start: int = 0, end: int | None = None) -> list[Any]:
    """Return the elements from `start` to just before `end`; a tensor's row by row."""
    items = (
        vector.items if isinstance(vector, Vector) else elements.numbers_in(_tensor(name, vector))
    )
    return items[checks.part(name, len(items), start, end)]


def _store(name: str, vector: Any, start: int, values: Sequence[Any]) -> None:
    stretch = checks.part(name, elements.plain(_length(name, vector)), start, start + len(values))
    if isinstance(vector, Vector):
        places.before_write(vector, name)
        vector.items[stretch] = values
    else:
        for at, value in enumerate(values, start):
            elements.flat_set(name, vector, at, value)


@library.define("vector?")
def _is_vector(value: Any) -> bool:
    """Whether `value` is a vector or a tensor."""
    return isinstance(value, Vector | Tensor)


@library.define("vector")
def _vector(*items: Any) -> Vector:
    """A new vector of `items`."""
    return Vector(items)


@library.define("make-vector")
def _make_vector(count: int, fill: Any = 0) -> Vector:
    """A new vector of `count` times `fill`."""
    return Vector([fill] * checks.size("make-vector", count))


@library.define("vector-length")
def _vector_length(vector: Any) -> Any:
    """The number of elements; of a matrix, all of them and not its rows."""
    return _length("vector-length", vector)


@library.define("vector-ref")
def _vector_ref(vector: Any, index: Any) -> Any:
    """The element at `index`, counting from 0; of a matrix, a copy of that row."""
    if not isinstance(vector, Vector):
        return elements.ref("vector-ref", _tensor("vector-ref", vector), [index])
    items = vector.items
    if type(index) is not int or not 0 <= index < len(items):
        index = checks.position("vector-ref", index, len(items))
    return items[index]


@library.define("vector-set!")
def _vector_set(vector: Any, index: Any, value: Any) -> None:
    """Put `value` at `index`, counting from 0; in a tensor, row by row."""
    if not isinstance(vector, Vector):
        elements.flat_set("vector-set!", _tensor("vector-set!", vector), index, value)
        return
    if type(index) is not int or not 0 <= index < len(vector.items):
        index = checks.position("vector-set!", index, len(vector.items))
    places.before_write(vector, "vector-set!")
    vector.items[index] = value


@library.define("vector->list")
def _vector_to_list(vector: Any, start: int = 0, end: int | None = None) -> Any:
    """A list of the elements from `start` to just before `end`."""
    return make_list(contents("vector->list", vector, start, end))


@library.define("%vector->list")
def _elements_for(name: Any, vector: Any) -> Any:
    """Return the elements for a procedure written in Eshkol, which refuses under its own `name`."""
    return make_list(contents(name, vector))


@library.define("list->vector")
def _list_to_vector(items: Any) -> Vector:
    """A new vector of a list's elements."""
    return Vector(checks.items_of("list->vector", items))


@library.define("vector-copy", "subvector")
def _vector_copy(vector: Any, start: int = 0, end: int | None = None) -> Vector:
    """A new vector of the elements from `start` to just before `end`."""
    return Vector(contents("vector-copy", vector, start, end))


@library.define("vector-append")
def _vector_append(*vectors: Any) -> Vector:
    """A new vector of the elements of all the vectors."""
    items = [item for vector in vectors for item in contents("vector-append", vector)]
    checks.size("vector-append", len(items))
    return Vector(items)


@library.define("vector-copy!")
def _copy_into(target: Any, at: int, source: Any, start: int = 0, end: int | None = None) -> None:
    """Put the elements of `source` from `start` to just before `end` in `target`, from `at` on."""
    _store("vector-copy!", target, at, contents("vector-copy!", source, start, end))


@library.define("vector-fill!")
def _vector_fill(vector: Any, fill: Any, start: int = 0, end: int | None = None) -> None:
    """Put `fill` at every index from `start` to just before `end`."""
    count = len(contents("vector-fill!", vector, start, end))
    _store("vector-fill!", vector, start, [fill] * count)
