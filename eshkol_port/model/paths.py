"""A weight is its dotted path. Paths nest into records; the keys 0, 1, 2 … make a list."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from eshkol_lang import limits
from eshkol_lang.data import Record, Tensor, make_list
from eshkol_lang.errors import EshkolError


class _Branch(dict[str, Any]):
    pass


def _tree(weights: Mapping[str, Any]) -> _Branch:
    root = _Branch()
    for path, value in weights.items():
        *parents, last = path.split(".")
        limits.NESTING.check(len(parents), f"the path {path[:40]}… has too many parts")
        branch = root
        for part in parents:
            branch = branch.setdefault(part, _Branch()) if isinstance(branch, _Branch) else branch
        if not isinstance(branch, _Branch) or last in branch:
            message = f"the weight {path} shares its path with a group of weights"
            raise EshkolError("weights", message, hint="rename one of them")
        branch[last] = value
    return root


def _nest(node: Any, path: str, leaf: Callable, sequence: Callable, record: Callable) -> Any:
    if not isinstance(node, _Branch):
        return leaf(node)
    items = {key: _nest(v, f"{path}.{key}", leaf, sequence, record) for key, v in node.items()}
    positions = [str(position) for position in range(len(items))]
    if items and items.keys() == set(positions):
        return sequence([items[position] for position in positions])
    return record(items, path)


def as_pytree(weights: Mapping[str, Any]) -> Any:
    return _nest(_tree(weights), "", lambda array: array, list, lambda fields, _: fields)


def as_record(weights: Mapping[str, Any], name: str = "p") -> Any:
    """Return the `p` that a model's source reads, or another parameter that holds tensors."""
    return _nest(_tree(weights), name, Tensor, make_list, Record)


def flatten(tree: Any) -> dict[str, Any]:
    """Return the leaves of nested dicts and lists by path. Keys may be dotted paths already."""

    def walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
        if isinstance(node, Mapping | list | tuple):
            for key, value in node.items() if isinstance(node, Mapping) else enumerate(node):
                yield from walk(value, (*path, str(key)))
        else:
            yield ".".join(path), node

    return dict(walk(tree, ()))
