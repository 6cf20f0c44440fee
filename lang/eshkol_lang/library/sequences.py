"""What `for` walks over, and the leaves of trees."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from eshkol_lang.data import Char, List, MutableString, Scalar, Tensor, Values, Vector, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library import elements
from eshkol_lang.library.arithmetic import add, multiply
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.sizes import Size
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.points import is_numeric

library = Library()


@dataclass(frozen=True)
class _Integers:
    """Evenly spaced, so that a compiled loop can compute each from its counter."""

    steps: range


@library.define("sequence-items")
def _items(sequence: Any) -> Any:
    """`sequence` made ready for `sequence-count` and `sequence-ref`."""
    if isinstance(sequence, Tensor) and elements.shape_of(sequence):
        return sequence
    if type(sequence) in (int, Scalar, Size):
        return _Integers(range(int(elements.plain(sequence))))
    if isinstance(sequence, str | MutableString):
        return Values(tuple(map(Char, str(sequence))))
    if not isinstance(sequence, List | Vector):
        hint = "for walks a list, a vector, a string, a tensor's rows or a count"
        raise EshkolError("wrong-type", f"{mention(sequence)} is no sequence", hint=hint)
    items = sequence.items if isinstance(sequence, Vector) else list(sequence)
    if items[1:] and all(type(item) is int for item in items) and (step := items[1] - items[0]):
        steps = range(items[0], items[0] + step * len(items), step)
        if list(steps) == items:
            return _Integers(steps)
    return Values(tuple(items))


def _length(items: Any) -> int:
    if isinstance(items, Tensor):
        return elements.plain(elements.shape_of(items)[0])
    return len(items.steps if isinstance(items, _Integers) else items.items)


@library.define("sequence-count")
def _count(*sequences: Tensor | _Integers | Values) -> int:
    """The length of the shortest of some `sequence-items`, or 1 if there are none."""
    return min(map(_length, sequences), default=1)


@library.define("sequence-ref")
def _ref(items: Any, index: Any) -> Any:
    """One element of `sequence-items`."""
    if isinstance(items, _Integers):
        return add(items.steps.start, multiply(index, items.steps.step))
    if isinstance(items, Tensor):
        return elements.ref("for", items, [index])
    return items.items[elements.plain(index)]


def _mismatch(expected: Any, found: Any) -> EshkolError:
    message = f"two trees differ: one has {mention(expected)} where the other has {mention(found)}"
    return EshkolError("shape-mismatch", message)


@library.define("tree-leaves")
def _leaves(tree: Any, *, like: Any = None) -> Any:
    """The tensors and numbers in `tree`, or whatever it holds where `like` has those."""
    if like is None:
        return make_list(trees.leaves(tree, is_numeric))
    return make_list(trees.matched(like, is_numeric, tree, _mismatch))


@library.define("tree-with-leaves")
def _with_leaves(tree: Any, leaves: List) -> Any:
    """`tree` with `leaves` in the places of its `tree-leaves`."""
    wanted, given = len(trees.leaves(tree, is_numeric)), list(leaves)
    if len(given) != wanted:
        raise EshkolError("shape-mismatch", f"the tree has {wanted} leaves, got {len(given)}")
    return trees.refill(tree, is_numeric, given)
