"""The printer: forms laid out as a Lisp programmer would, within `WIDTH` columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

from eshkol_lang.data import Symbol
from eshkol_lang.errors import Source
from eshkol_lang.syntax.boxes import measure
from eshkol_lang.syntax.fitting import WIDTH, fit
from eshkol_lang.syntax.forms import CLOSERS, Form, Group, Name
from eshkol_lang.syntax.nodes import Node, parse
from eshkol_lang.syntax.page import render
from eshkol_lang.syntax.reader import QUOTES
from eshkol_lang.syntax.writer import write

__all__ = ["WIDTH", "Comment", "flat", "lay_out", "must_break"]

_MARKS = {name: mark for mark, name in QUOTES.items()}


@dataclass(frozen=True)
class Comment:
    """A line of its own, held by an `Atom` among a group's items."""

    text: str

    def __str__(self) -> str:
        return ";; " + "".join(c if c.isprintable() else "?" for c in self.text)


def lay_out(form: Form) -> str:
    """Return `form` as indented text."""
    return render(fit(measure(_spelled(form))))


def flat(form: Form) -> str:
    """Return `form` on one line."""
    return "".join(_spelled(form).pieces())


def must_break(form: Form) -> bool:
    """Tell whether `form` takes several lines, however much room it has."""
    return math.isinf(measure(_spelled(form)).width)


def _spelled(form: Form) -> Node:
    root = _node(form)
    waiting = [(form, root)]
    while waiting:
        form, node = waiting.pop()
        if not isinstance(form, Group):
            continue
        items = form.items if node.closer else form.items[1:]
        node.items = [_node(item) for item in items]
        waiting += zip(items, node.items, strict=True)
        if _head(form) == "module":
            for (previous, item), inner in zip(pairwise(items), node.items[1:], strict=True):
                inner.after_blank = _starts_paragraph(previous, item)
        if form.tail:
            node.items += Node("."), _node(form.tail)
            waiting.append((form.tail, node.items[-1]))
    return root


def _node(form: Form) -> Node:
    """Return the node of an atom, or of a group without its items."""
    if isinstance(form, Name):
        return Node(_symbol(form.text))
    if isinstance(form, Group):
        mark = _MARKS.get(_head(form)) if len(form.items) == 2 and not form.tail else None
        return Node(mark) if mark else Node(form.opener, closer=CLOSERS[form.opener])
    text = write(form.value)
    if isinstance(form.value, Comment):
        return Node(text.rstrip(), is_comment=True, starts_line=True, ends_line=True)
    return parse(Source("<atom>", text))[0] if text.startswith(("#(", "#u8(")) else Node(text)


@lru_cache(maxsize=4096)
def _symbol(name: str) -> str:
    return write(Symbol(name))


def _head(form: Form) -> str:
    first = form.items[0] if isinstance(form, Group) and form.items and form.opener == "(" else None
    return first.text if isinstance(first, Name) else ""


def _starts_paragraph(previous: Form, item: Form) -> bool:
    if not isinstance(previous, Group) or _head(item) == "provide":
        return False
    return _head(item) == "define" or _head(item) != _head(previous)
