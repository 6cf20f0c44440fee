"""What the Scheme procedures share: checks of their arguments, and ways to register them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

from eshkol_lang import limits
from eshkol_lang.data import List
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library.elements import plain
from eshkol_lang.syntax.writer import mention

Kind = TypeVar("Kind")
Function = TypeVar("Function", bound=Callable[..., Any])

_ELEMENTS_PER_STEP = 4
MAX_COUNT = 2**28
"""More elements than this are a mistake, which would otherwise fill the memory."""


def wrong_type(name: str, wanted: str, value: Any, hint: str | None = None) -> EshkolError:
    return EshkolError("wrong-type", f"{name} needs {wanted}, got {mention(value)}", hint=hint)


def out_of_range(name: str, wanted: str, value: Any) -> EshkolError:
    return EshkolError("out-of-range", f"{name} needs {wanted}, got {mention(value)}")


def expect(name: str, wanted: str, kind: type[Kind], value: Any) -> Kind:
    if not isinstance(value, kind):
        raise wrong_type(name, wanted, value)
    return value


def items_of(name: str, value: Any) -> list[Any]:
    """Return the elements of a proper list."""
    if not isinstance(value, List):
        raise wrong_type(name, "a list", value)
    return list(value)


def whole(name: str, value: Any) -> int:
    """Return an integer that is exact or not, and is perhaps being differentiated."""
    number = plain(value)
    if type(number) is int or (type(number) is float and number.is_integer()):
        return int(number)
    raise wrong_type(name, "an integer", value)


def position(name: str, index: Any, size: int) -> int:
    """Return `index`, which must lie from 0 to just before `size`."""
    if not 0 <= (at := whole(name, index)) < size:
        message = f"{name} got index {mention(at)} for {counted(size, 'element')}"
        raise EshkolError("out-of-range", message)
    return at


def size(name: str, count: int) -> int:
    """Return how many elements to make."""
    if not 0 <= count <= MAX_COUNT:
        raise out_of_range(name, f"a count from 0 to {MAX_COUNT:,}", count)
    limits.spend_steps(count // _ELEMENTS_PER_STEP)
    return count


def part(name: str, length: int, start: int, end: int | None) -> slice:
    """Return the positions from `start` to just before `end`, which is `length` by default."""
    end = length if end is None else end
    if not 0 <= start <= end <= length:
        stretch = f"{mention(start)} to {mention(end)}"
        message = f"{name} got the range {stretch} for {counted(length, 'element')}"
        raise EshkolError("out-of-range", message)
    return slice(start, end)


def documented(function: Function, doc: str) -> Function:
    """Give a docstring to one of a family of procedures that a loop makes."""
    function.__doc__ = doc
    return function


def holds_between(test: Callable[[Any, Any], bool], *values: Any) -> bool:
    return all(test(a, b) for a, b in pairwise(values))


def restricted(
    library: Library, *names: str, kind: Callable[..., Any] = Primitive
) -> Callable[[Function], Function]:
    """Like `library.define`, for a procedure that needs the permission "files"."""

    def add(function: Function) -> Function:
        library.update({name: Restricted("files", kind(name, function)) for name in names})
        return function

    return add
