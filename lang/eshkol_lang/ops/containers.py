"""Lists of tensors, and tensors that may be absent: the module `eshkol/containers`.

These take ordinary lists, and `#f` for what is absent. Unlike Scheme's own procedures, they can be
exported when an input or a loop decides a list's length. A negative position counts from the end.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.containers import (
    ListType,
    OptionalType,
    Type,
    Unranked,
    full_type,
    join,
    with_free_sizes,
)
from eshkol_lang.tensors.op import Rule
from eshkol_lang.tensors.op import op as core_op
from eshkol_lang.tensors.parameters import Array, Held, Index, Operand, Tensors

op = partial(core_op, module="eshkol/containers")


def _list(items: Any, at: Abstract | None = None) -> ListType:
    rules.require(at is None or sizes.product(at.shape) == 1, "needs a single position")
    if not isinstance(found := full_type(items), ListType):
        raise rules.Mismatch(f"needs a list of tensors, got {found}")
    return found


def _position(at: Array, count: int, last: int) -> int:
    position = known_elements(at).item()
    if not -count <= position <= last:
        message = f"there is no position {position} in a list of {counted(count, 'tensor')}"
        raise EshkolError("out-of-range", message)
    return position + count * (position < 0)


def _counted(items: Any) -> TensorType:
    _list(items)
    return TensorType(dtypes.in_effect(dtypes.I64), ())


@op("list-count", rule=_counted)
def list_count(items: Tensors, /) -> Any:
    """How many tensors there are, as an `i64` tensor."""
    return np.asarray(len(items), dtypes.in_effect(dtypes.I64))


def _element(items: Any, at: Abstract | None = None) -> Any:
    item = _list(items, at).item
    rules.require(item, "needs a list that is not empty")
    return with_free_sizes(item)


@op("list-at", rule=_element)
def list_at(items: Tensors, at: Index, /) -> Array:
    """The tensor at a position."""
    return items[_position(at, len(items), len(items) - 1)]


def _extended(items: Any, x: Abstract, at: Abstract | None) -> ListType:
    return join(_list(items, at), full_type((x,)))


@op("list-insert", rule=_extended)
def list_insert(items: Tensors, x: Operand, at: Index | None = None, /) -> list[Array]:
    """The list with `x` at a position, by default after the last."""
    position = len(items) if at is None else _position(at, len(items), len(items))
    return [*items[:position], x, *items[position:]]


@op("list-erase", rule=_list)
def list_erase(items: Tensors, at: Index = -1, /) -> list[Array]:  # type: ignore[assignment]
    """The list without the tensor at a position."""
    position = _position(at, len(items), len(items) - 1)
    return [*items[:position], *items[position + 1 :]]


def _joining(is_stacked: bool) -> Rule:
    def rule(items: Any, axis: int) -> TensorType | Unranked:
        if isinstance(items, tuple) and items:
            rules.same_shape(items, None if is_stacked else rules.axis(axis, items[0].ndim))
        if isinstance(item := _element(items), Unranked):
            return item
        axis = rules.axis(axis, len(item.shape) + is_stacked)
        shape = (*item.shape[:axis], sizes.variable(), *item.shape[axis + (not is_stacked) :])
        return TensorType(item.dtype, shape)

    return rule


@op("list-concat", rule=_joining(False))
def list_concat(items: Tensors, axis: int = 0, /) -> Array:
    """The tensors end to end along `axis`."""
    return jnp.concatenate(items, axis)


@op("list-stack", rule=_joining(True))
def list_stack(items: Tensors, axis: int = 0, /) -> Array:
    """The tensors, which have one shape, along a new axis."""
    return jnp.stack(items, axis)


def _slices(x: Abstract, axis: int) -> ListType:
    shape = rules.replaced(x.shape, rules.axis(axis, x.ndim))
    return ListType(x.dtype, TensorType(x.dtype, shape))


@op("unstack", rule=_slices, domain="anything")
def unstack(x: Array, axis: int = 0, /) -> list[Array]:
    """A list of the slices of `x` along `axis`, which they lose."""
    return list(jnp.unstack(x, axis=axis))


def _pieces(x: Abstract, lengths: Abstract, axis: int) -> ListType:
    rules.require(lengths.ndim < 2, "needs one length, or a vector of them")
    is_one = lengths.ndim == 0 and getattr(lengths, "content", None) == 1
    shape = rules.replaced(x.shape, rules.axis(axis, x.ndim), 1 if is_one else None)  # type: ignore[arg-type]
    return ListType(x.dtype, TensorType(x.dtype, shape))


@op("chunks", rule=_pieces, domain="anything")
def chunks(x: Array, lengths: Index, /, *, axis: int = 0) -> list[Array]:
    """A list of parts of `x` along `axis`: one for each length, or all of one but for the last."""
    given, size = known_elements(lengths), x.shape[axis]
    fits = given.sum() == size and (given >= 0).all() if given.ndim else given > 0
    rules.require(fits, f"cannot cut {size} into parts of {given.tolist()}")
    starts = (given.cumsum() - given).tolist() if given.ndim else range(0, size, given)
    return jnp.split(x, list(starts), axis)[1:]


@op("optional", rule=lambda value: join(OptionalType(None), full_type(value)))
def optional(value: Held, /) -> Any:
    """`value`, which an export then declares as one that may be absent."""
    return list(value) if isinstance(value, tuple) else False if value is None else value


@op("present?", rule=lambda value: TensorType(dtypes.BOOL, ()))
def is_present(value: Held, /) -> Any:
    """Whether `value` is a tensor or a list, and not `#f`; as a boolean tensor."""
    return np.asarray(value is not None)


def _contents(value: Any) -> Type:
    found = full_type(value)
    inner = found.inner if isinstance(found, OptionalType) else found
    if inner is None:
        raise rules.Mismatch("needs a value that is present")
    return with_free_sizes(inner)


@op("present", rule=_contents)
def present(value: Held, /) -> Any:
    """`value`, after a check that it is not `#f`."""
    return list(value) if isinstance(value, tuple) else value
