"""Imports put off until first use, so that `--help` and plugin registration never load JAX."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def resolve(target: str) -> Any:
    """Return the object that `package.module:name` names."""
    module, _, name = target.partition(":")
    return getattr(import_module(module), name)


def lazy_attributes(owner: str, homes: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """Return a module's `__getattr__`, which finds each name in its home."""

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names:
                return resolve(f"{home}:{name}")
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")

    return find
