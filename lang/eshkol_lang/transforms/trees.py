"""Lists, vectors and records as trees, whose leaves JAX can transform."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from eshkol_lang.data import NIL, Pair, Record, Values, Vector, make_list
from eshkol_lang.errors import EshkolError

Test = Callable[[Any], object]


def branch(tree: Any) -> tuple[Any, Sequence[Any]] | None:
    """Return what kind of node `tree` is, and its children; for a leaf, None."""
    if isinstance(tree, Pair):
        items, tail = tree.unroll()
        if isinstance(tail, Pair):
            raise EshkolError("wrong-type", "a circular list is no tree")
        return (Pair, len(items), tail is NIL), items if tail is NIL else [*items, tail]
    if isinstance(tree, Vector | Values):
        return (type(tree), len(tree.items)), tree.items
    if isinstance(tree, Record):
        return (Record, frozenset(tree.fields)), list(tree.fields.values())
    return None


def children_like(model: Any, tree: Any) -> Sequence[Any] | None:
    """Return the children of `tree` in the order of `model`'s, or None if the two differ."""
    first, second = branch(model), branch(tree)
    if first is None or second is None or first[0] != second[0]:
        return None
    return [tree.fields[name] for name in model.fields] if isinstance(tree, Record) else second[1]


def maker(model: Any) -> Callable[[Sequence[Any]], Any]:
    """Return what makes a node like `model` of other children."""
    if isinstance(model, Record):
        fields, name, is_typed = tuple(model.fields), model.name, model.is_typed
        return lambda children: Record(dict(zip(fields, children, strict=True)), name, is_typed)
    if isinstance(model, Pair):
        is_proper = model.unroll()[1] is NIL
        return make_list if is_proper else lambda children: make_list(children[:-1], children[-1])
    return Vector if isinstance(model, Vector) else lambda children: Values(tuple(children))


def rebuilt(model: Any, children: Sequence[Any]) -> Any:
    return maker(model)(children)


def tree_map(change: Callable[[Any], Any], tree: Any, keep: Test | None = None) -> Any:
    """Return a copy of `tree` with each leaf changed. A node that `keep` accepts is a leaf."""
    node = None if keep and keep(tree) else branch(tree)
    if node is None:
        return change(tree)
    return rebuilt(tree, [tree_map(change, child, keep) for child in node[1]])


def walk(tree: Any, keep: Test | None = None) -> Iterator[Any]:
    """Yield the leaves in the order in which `tree_map` changes them."""
    waiting = [tree]
    while waiting:
        tree = waiting.pop()
        node = None if keep and keep(tree) else branch(tree)
        if node is None:
            yield tree
        else:
            waiting += reversed(node[1])


def named_leaves(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield each leaf with its dotted path, which starts with `path`."""
    if (node := branch(tree)) is None:
        yield path, tree
        return
    keys = tree.fields if isinstance(tree, Record) else range(len(node[1]))
    for key, child in zip(keys, node[1], strict=True):
        yield from named_leaves(child, f"{path}.{key}" if path else str(key))


def leaves(tree: Any, wanted: Test) -> list[Any]:
    return [leaf for leaf in walk(tree, wanted) if wanted(leaf)]


def refill(tree: Any, wanted: Test, values: Iterable[Any]) -> Any:
    """Return `tree` with `values` in the places of its `leaves`."""
    supply = iter(values)
    return tree_map(lambda leaf: next(supply) if wanted(leaf) else leaf, tree, wanted)


def matched(model: Any, wanted: Test, tree: Any, mismatch: Callable[[Any, Any], Exception]) -> list:
    """Return the parts of `tree` that stand where the `leaves` of `model` do.

    `#f` in `tree` stands for `#f` at each leaf below it.
    """
    if wanted(model):
        return [tree]
    if (node := branch(model)) is None:
        return []
    children = [False] * len(node[1]) if tree is False else children_like(model, tree)
    if children is None:
        raise mismatch(model, tree)
    pairs = zip(node[1], children, strict=True)
    return [part for inner, child in pairs for part in matched(inner, wanted, child, mismatch)]
