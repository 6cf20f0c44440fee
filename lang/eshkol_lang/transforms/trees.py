"""Lists, vectors and records as trees, whose leaves JAX can transform."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from eshkol_lang.data import Pair, Record, Values, Vector, make_list


def tree_map(
    change: Callable[[Any], Any], tree: Any, keep: Callable[[Any], bool] | None = None
) -> Any:
    """Return a copy of `tree` with each leaf changed. A node that `keep` accepts is a leaf."""

    def each(items: Iterable[Any]) -> list[Any]:
        return [tree_map(change, item, keep) for item in items]

    if keep and keep(tree):
        return change(tree)
    match tree:
        case Pair():
            items, tail = tree.unroll()
            return make_list(each(items), change(tail))
        case Vector():
            return Vector(each(tree.items))
        case Record():
            return Record(
                dict(zip(tree.fields, each(tree.fields.values()), strict=True)), tree.name
            )
        case Values():
            return Values(tuple(each(tree.items)))
    return change(tree)


def leaves(tree: Any, wanted: Callable[[Any], bool]) -> list[Any]:
    found: list[Any] = []
    tree_map(lambda leaf: found.append(leaf) if wanted(leaf) else None, tree)
    return found


def refill(tree: Any, wanted: Callable[[Any], bool], values: Iterable[Any]) -> Any:
    """Return `tree` with `values` in the places of its `leaves`."""
    supply = iter(values)
    return tree_map(lambda leaf: next(supply) if wanted(leaf) else leaf, tree)
