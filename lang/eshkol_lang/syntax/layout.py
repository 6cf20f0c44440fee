"""The printer: forms laid out as a Lisp programmer would, within a given width."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.syntax.forms import CLOSERS, Atom, Form, Group, Name, is_name, starts_with
from eshkol_lang.syntax.writer import write

WIDTH = 100
_BINDERS = {"let", "let*", "letrec", "letrec*", "let-values", "let*-values"}
_BODY_FORMS = {"module", "define", "lambda", "when", "unless", *_BINDERS}


@dataclass(frozen=True)
class Comment:
    """A line of its own, held by an `Atom` among a group's items."""

    text: str

    def __str__(self) -> str:
        return ";; " + "".join(c if c.isprintable() else "?" for c in self.text)


def lay_out(form: Form) -> str:
    """Return `form` as indented text."""
    return _place(form, 0, 0)


def flat(form: Form) -> str:
    """Return `form` on one line."""
    if isinstance(form, Atom):
        return write(form.value)
    if isinstance(form, Name):
        return write(Symbol(form.text))
    if starts_with(form, "quote") and len(form.items) == 2:
        return "'" + flat(form.items[1])
    tail = f" . {flat(form.tail)}" if form.tail else ""
    return form.opener + " ".join(map(flat, form.items)) + tail + CLOSERS[form.opener]


def must_break(form: Form) -> bool:
    if not isinstance(form, Group):
        return isinstance(form, Atom) and isinstance(form.value, Comment)
    return _head(form) in _BODY_FORMS - {"lambda"} or any(map(must_break, form.items))


def _head(form: Group) -> str | None:
    first = form.items[0] if form.items and form.opener == "(" else None
    return first.text if isinstance(first, Name) else None


def _fits(form: Form, column: int, closers: int) -> bool:
    return not must_break(form) and column + len(flat(form)) + closers <= WIDTH


def _place(form: Form, column: int, closers: int) -> str:
    """Lay out `form` from `column`, leaving room for the `closers` brackets that follow it."""
    if not isinstance(form, Group) or not form.items or form.tail or _fits(form, column, closers):
        return flat(form)
    head, inner = _head(form), column + len(form.opener)
    if head in _BODY_FORMS and len(form.items) > 2:
        text = _body_form(head, form.items[1:], column, closers + 1)
    elif head is not None and len(form.items) > 1:
        text = _call(head, form.items[1:], column, closers + 1)
    elif _is_binding(form):
        text = _binding(form.items, inner, closers + 1)
    else:
        text = _filled(form.items, inner, closers + 1)
    return form.opener + text + CLOSERS[form.opener]


def _is_binding(form: Group) -> bool:
    return len(form.items) == 2 and isinstance(form.items[0], Name)


def _binding(items: Sequence[Form], column: int, closers: int) -> str:
    name, value = flat(items[0]), items[1]
    beside = _place(value, column + len(name) + 1, closers)
    below = _place(value, column, closers)
    if _cost(below, column) + 1 < _cost(beside, column + len(name) + 1):
        return f"{name}\n{' ' * column}{below}"
    return f"{name} {beside}"


def _cost(text: str, column: int) -> int:
    """Count lines, and count heavily those that overflow."""
    lines = (" " * column + text).split("\n")
    return sum(1 if len(line) <= WIDTH else 10 for line in lines)


def _body_form(head: str, items: Sequence[Form], column: int, closers: int) -> str:
    if head == "let" and isinstance(items[0], Name) and items[2:]:
        head, items = f"let {flat(items[0])}", items[1:]
    first, body, start = items[0], items[1:], column + len(head) + 2
    if head in _BINDERS and isinstance(first, Group):
        header = f"({_stacked(first.items, start + 1, 1)})"
    else:
        header = _place(first, start, 0)
    text = f"{head} {header}"
    for previous, item in pairwise((first, *body)):
        gap = "\n" if head == "module" and _starts_paragraph(previous, item) else ""
        indent = column + 2
        text += f"{gap}\n{' ' * indent}{_place(item, indent, closers if item is body[-1] else 0)}"
    return text


def _starts_paragraph(previous: Form, item: Form) -> bool:
    if not isinstance(previous, Group) or starts_with(item, "provide"):
        return False
    same_kind = isinstance(item, Group) and _head(item) == _head(previous)
    return starts_with(item, "define") or not same_kind


def _call(head: str, arguments: Sequence[Form], column: int, closers: int) -> str:
    start = column + len(head) + 2
    if start > WIDTH // 2:  # Aligning with the first argument would leave them too little room.
        return f"{head}\n{' ' * (column + 1)}{_stacked(arguments, column + 1, closers)}"
    return f"{head} {_stacked(arguments, start, closers)}"


def _stacked(items: Sequence[Form], column: int, closers: int) -> str:
    """Put one item on each line, but keep options, each with its value, together."""
    lines: list[str] = []
    index, after_option = 0, False
    while index < len(items):
        item = items[index]
        is_option = isinstance(item, Atom) and isinstance(item.value, Keyword)
        prefix = ""
        if is_option and index + 1 < len(items):
            prefix, index = flat(item) + " ", index + 1
        trailing = closers if index == len(items) - 1 else 0
        text = prefix + _place(items[index], column + len(prefix), trailing)
        joined = f"{lines[-1]} {text}" if is_option and after_option else "\n"
        if "\n" not in joined and column + len(joined) + trailing <= WIDTH:
            lines[-1] = joined
        else:
            lines.append(text)
        index, after_option = index + 1, is_option
    return ("\n" + " " * column).join(lines)


def _filled(items: Sequence[Form], column: int, closers: int) -> str:
    """Fill lines with atoms; a list of lists gets a line for each."""
    if any(isinstance(item, Group) for item in items) and not any(is_name(i, ":") for i in items):
        return _stacked(items, column, closers)
    lines = [""]
    for word in map(flat, items):
        if lines[-1] and column + len(lines[-1]) + 1 + len(word) + closers > WIDTH:
            lines.append("")
        lines[-1] += f" {word}" if lines[-1] else word
    return ("\n" + " " * column).join(lines)
