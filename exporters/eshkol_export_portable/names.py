"""Names and strings in plain ASCII, which every reader of Eshkol takes in the same way."""

from __future__ import annotations

import re
from collections.abc import Iterable
from itertools import count


class Names:
    """Gives out each name once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)

    def fresh(self, stem: str) -> str:
        numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
        self._taken.add(name := next(name for name in numbered if name not in self._taken))
        return name


def identifier(text: str, kind: str) -> str:
    """Return a variable's name. `kind` goes first where the text does not start with a letter."""
    words = re.findall("[a-z0-9_]+", text.lower())
    return "-".join(words if words and words[0][0].isalpha() else [kind, *words])


def plain(text: str) -> str:
    """Return `text` without what a string would have to escape, or might interpolate."""
    return re.sub(r"[^A-Za-z0-9 _.,:/()+*<>=-]", "_", text)
