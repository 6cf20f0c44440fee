"""Source as the printer sees it: tokens in their own spelling, brackets, and comments."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from eshkol_lang.errors import Source, Span
from eshkol_lang.syntax.forms import CLOSERS
from eshkol_lang.syntax.reader import QUOTES, tokens

_END_OF_LINE = re.compile(r"[^\S\n]*(\n|\Z)")


@dataclass(eq=False, slots=True)
class Node:
    """A token, a comment, or `items` between `text` and `closer`.

    A mark, such as `'` or `#;`, has items but no closer. A phrase has no text either: it holds
    items that belong together, such as a keyword and its value.
    """

    text: str
    items: list[Node] = field(default_factory=list)
    closer: str = ""
    after_blank: bool = False
    is_comment: bool = False
    starts_line: bool = False  # Only a comment remembers where its lines broke.
    ends_line: bool = False

    @property
    def is_phrase(self) -> bool:
        return not self.text

    @property
    def is_atom(self) -> bool:
        """A quoted atom counts as one."""
        return not self.items or (self.text in QUOTES and not self.items[0].items)

    @property
    def is_margin_comment(self) -> bool:
        return self.text.startswith(";") and not self.starts_line

    @property
    def head(self) -> str:
        return self.items[0].text if self.text == "(" and self.items else ""

    @property
    def code(self) -> list[Node]:
        return [item for item in self.items if not item.is_comment]

    @property
    def opener(self) -> str:
        """`text`, with a space if it would run into the first item and make `,@`."""
        runs_on = self.text == "," and self.items[0].text.startswith("@")
        return ", " if runs_on else self.text

    def pieces(self) -> Iterator[str]:
        """Yield the brackets, tokens and spaces of this node on one line."""
        waiting: list[Node | str] = [self]
        while waiting:
            part = waiting.pop()
            if isinstance(part, str):
                yield part
            elif part.items:
                spaced = [each for item in reversed(part.items) for each in (" ", item)]
                waiting += (part.closer, *spaced[1:], part.opener)
            else:
                yield part.text + part.closer


def parse(source: Source) -> list[Node]:
    """Return the forms and comments of a source that the reader accepts."""
    pending, previous = [Node("")], Span(source, 0, 0)
    for kind, span in tokens(source):
        items = pending[-1].items
        newlines = source.text.count("\n", previous.end, span.start)
        after_blank = newlines > 1 and bool(items)
        if kind == "comment":
            if newlines == 1 and items and _continues(items[-1], previous, span):
                items[-1].text += "\n" + span.text.rstrip()
            else:
                items.append(_comment(span, newlines > 0 or not items, after_blank))
        elif kind == "close":
            pending.pop().closer = span.text
            _end_marks(pending)
        else:
            items.append(Node(span.text, after_blank=after_blank))
            if kind in ("open", "prefix"):
                pending.append(items[-1])
            else:
                _end_marks(pending)
        previous = span
    return pending[0].items


def _end_marks(pending: list[Node]) -> None:
    """A datum ends the marks before it as far as a `#;`, which leaves no datum for the others."""
    while len(pending) > 1 and pending[-1].text not in CLOSERS:
        if pending.pop().text == "#;":
            break


def _comment(span: Span, starts_line: bool, after_blank: bool) -> Node:
    return Node(
        span.text.rstrip() if span.text.startswith(";") else span.text,
        after_blank=after_blank,
        is_comment=True,
        starts_line=starts_line,
        ends_line=_END_OF_LINE.match(span.source.text, span.end) is not None,
    )


def _continues(above: Node, place: Span, comment: Span) -> bool:
    """Tell whether `comment` is one more line of a margin comment, which is at `place`."""
    is_single = re.match(";(?!;)", comment.text) is not None
    return above.is_margin_comment and is_single and comment.column == place.column
