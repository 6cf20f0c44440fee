"""Pieces of shape rules. A rule objects only to what is wrong for every value of the free sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import zip_longest
from typing import Any

from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import ARRAYS, Abstract, TensorType
from eshkol_lang.tensors.sizes import Dim, Shape, show_shape


class Mismatch(Exception):
    """A rule's objection, worded to follow the op's name."""

    def __init__(self, objection: str, hint: str | None = None) -> None:
        super().__init__(objection)
        self.hint = hint


def require(condition: object, objection: str, hint: str | None = None) -> None:
    if not condition:
        raise Mismatch(objection, hint)


def axis(position: int, rank: int) -> int:
    """Return `position` counted from the front."""
    require(not isinstance(position, sizes.Size), "needs a fixed axis")
    require(-rank <= position < rank, f"has no axis {position} at rank {rank}")
    return position % rank


def axes(positions: int | Sequence[int] | None, rank: int) -> tuple[int, ...]:
    """Return one axis, several, or for None all of them, counted from the front."""
    if positions is None:
        return tuple(range(rank))
    found = tuple(
        axis(p, rank) for p in (positions if isinstance(positions, Iterable) else [positions])
    )
    require(len(set(found)) == len(found), f"got an axis twice in {show_shape(found)}")
    return found


_equations: ContextVar[list[tuple[Dim, Dim]] | None] = ContextVar("equations", default=None)


@contextmanager
def noting(equations: list[tuple[Dim, Dim]], *, is_kept: bool = True) -> Iterator[None]:
    """Add to `equations` each pair of sizes that a rule takes to be equal without proof.

    Those that are kept also go to the enclosing list.
    """
    token = _equations.set(equations)
    try:
        yield
    finally:
        _equations.reset(token)
        if (outer := _equations.get()) is not None and is_kept:
            outer += equations


stretched: ContextVar[list[tuple[Dim, Dim]] | None] = ContextVar("stretched", default=None)
"""If set, it gets each pair of sizes that broadcast only if they are equal or one is 1."""


def assume(left: Dim, right: Dim) -> None:
    """Note that the call is right only if the two sizes turn out equal."""
    if left != right and (equations := _equations.get()) is not None:
        equations.append((left, right))


def unify(left: Dim, right: Dim, what: str, hint: str | None = None) -> Dim:
    """Return the more definite of two sizes that must be equal."""
    if sizes.differ(left, right):
        raise Mismatch(f"needs equal {what}, got {left} and {right}", hint)
    assume(left, right)
    return right if isinstance(right, int) else left


def natural(shape: Iterable[Dim]) -> Shape:
    shape = tuple(shape)
    fixed = [size for size in shape if isinstance(size, int)]
    if min(fixed, default=0) < 0:
        raise Mismatch(f"cannot make a tensor of shape {show_shape(shape)}")
    return shape


def broadcast(*shapes: Sequence[Dim]) -> Shape:
    result: Shape = ()
    for shape in shapes:
        pairs = list(zip_longest(reversed(result), reversed(shape), fillvalue=1))
        joined = [sizes.broadcast(left, right) for left, right in pairs]
        if None in joined:
            raise Mismatch(f"cannot broadcast {show_shape(result)} with {show_shape(shape)}")
        for left, right in pairs:
            if sizes.is_capped(left, right) or sizes.is_capped(right, left):
                assume(left, right)
            elif (
                left != right and 1 not in (left, right) and (noted := stretched.get()) is not None
            ):
                noted.append((left, right))
        result = tuple(size for size in reversed(joined) if size is not None)
    return result


def stretches_to(tensor: Abstract | None, shape: Shape, what: str) -> None:
    """Object unless `tensor`, if there is one, broadcasts to `shape` without enlarging it."""
    if tensor is not None:
        joined = broadcast(tensor.shape, shape)
        if len(joined) > len(shape) or any(map(sizes.differ, joined, shape)):
            raise Mismatch(f"cannot stretch its {what} to {show_shape(shape)}")


def same_shape(tensors: Sequence[Abstract], except_at: int | None = None) -> Shape:
    require(tensors, "needs at least one tensor")
    require(len({tensor.ndim for tensor in tensors}) == 1, "needs tensors of one rank")
    shape = list(tensors[0].shape)
    for tensor in tensors[1:]:
        for position, size in enumerate(tensor.shape):
            if position != except_at:
                shape[position] = unify(shape[position], size, f"sizes on axis {position}")
    return tuple(shape)


def replaced(shape: Shape, position: int, *new: Dim) -> Shape:
    return (*shape[:position], *new, *shape[position + 1 :])


def elementwise(**arguments: Any) -> TensorType:
    """The tensors broadcast, and the result has the last one's dtype."""
    tensors = [value for value in arguments.values() if isinstance(value, ARRAYS)]
    return TensorType(tensors[-1].dtype, broadcast(*(tensor.shape for tensor in tensors)))


def predicate(**arguments: Any) -> TensorType:
    """The tensors broadcast, and the result is boolean."""
    return TensorType(dtypes.BOOL, elementwise(**arguments).shape)


def along_axis(x: Abstract, axis: int, **_: Any) -> TensorType:
    """The result is like `x`, which must have the axis."""
    axes(axis, x.ndim)
    return TensorType(x.dtype, x.shape)
