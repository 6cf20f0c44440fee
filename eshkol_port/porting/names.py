"""Identifiers for the things in a port, whatever characters their outside names hold."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import cache
from itertools import takewhile

from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.numerals import parse_number

WEIGHTS = "p"


def word(text: str) -> str:
    """Return `text` with an underscore for each run of characters that a name cannot hold."""
    return re.sub(r"[^\w-]+", "_", re.sub(r"^[^\w]+|[^\w]+$", "", text))


def kebab(text: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|_+", "-", word(text)).lower().strip("-")


@cache
def _builtins() -> frozenset[str]:
    module = Interpreter().load(Source("<names>", "(require eshkol/xla)"))
    return frozenset(
        {*module.visible(), WEIGHTS, "forward", "else", "_", "Tensor", "List", "Optional"}
    )


def is_builtin(name: str) -> bool:
    return name in _builtins()


class Namespace:
    """Hands out names that are distinct, shadow nothing built in, and never read as numbers."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._suffixes: Counter[str] = Counter()

    def claim(self, wanted: str, kind: str, separator: str = "_") -> str:
        """Return `wanted` if it can be had. Otherwise it gets `kind`, or a number, added."""
        name = word(wanted) or kind
        if name[0].isdigit() or parse_number(name) is not None:
            name = f"{kind}{separator}{name}"
        elif name in _builtins():
            name = f"{name}{separator}{kind}"
        free = name
        while free in self.taken or free in _builtins():
            self._suffixes[name] += 1
            free = f"{name}{separator}{self._suffixes[name] + 1}"
        self.taken.add(free)
        return free

    def release(self, name: str, keeping: Collection[str]) -> None:
        if name not in keeping:
            self.taken.discard(name)
            if numbered := re.fullmatch(r"(.+)-([2-9])", name):
                self._suffixes[numbered[1]] = min(self._suffixes[numbered[1]], int(numbered[2]) - 2)


def common_start(paths: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the parts with which all of `paths` begin."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*paths, strict=False))
    return tuple(column[0] for column in columns)
