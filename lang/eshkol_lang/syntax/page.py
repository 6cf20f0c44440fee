"""From a layout to text: lines that no plan could fit are wrapped, and margin comments aligned."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from eshkol_lang.syntax.fitting import WIDTH, Break, Layout
from eshkol_lang.syntax.nodes import Node


@dataclass(slots=True)
class _Line:
    indent: int
    pieces: list[str] = field(default_factory=list)
    comment: list[str] = field(default_factory=list)  # The rows of a margin comment.
    comment_column: int = 0

    @property
    def code(self) -> str:
        return " " * self.indent + "".join(self.pieces)

    @property
    def end(self) -> int:
        return len(self.code.rpartition("\n")[2])

    def __str__(self) -> str:
        if not self.comment:
            return self.code
        gap = " " * (self.comment_column - self.end)
        return self.code + gap + ("\n" + " " * self.comment_column).join(self.comment)


def render(layout: Layout) -> str:
    lines = [row for line in _lines(layout) for row in _wrapped(line)]
    _align_comments(lines)
    return "\n".join(map(str, lines))


def _lines(layout: Layout) -> list[_Line]:
    lines, waiting = [_Line(0)], layout.parts[::-1]
    while waiting:
        match waiting.pop():
            case Layout(parts):
                waiting += reversed(parts)
            case Break(indent, after_blank):
                lines += [_Line(0), _Line(indent)] if after_blank else [_Line(indent)]
            case Node(text, is_margin_comment=True):
                lines[-1].pieces.pop()  # The space before it.
                lines[-1].comment = text.split("\n")
            case Node() as node:
                lines[-1].pieces += filter(None, node.pieces())
            case str(text) if text:
                lines[-1].pieces.append(text)
    return lines


def _wrapped(line: _Line) -> list[_Line]:
    """Return `line` within the width, even at the cost of its indentation."""
    if len(line.code) <= WIDTH or any(map(_cannot_help, line.pieces)):
        return [line]
    rows: list[str] = []
    for word in _words(line.pieces):
        if rows and line.indent + len(rows[-1]) + len(word) <= WIDTH:
            rows[-1] += word
        else:
            rows.append(word.removeprefix(" "))
    wrapped = [_Line(min(line.indent, WIDTH - len(row)), [row]) for row in rows]
    wrapped[-1].comment = line.comment
    return wrapped


def _cannot_help(piece: str) -> bool:
    """A break beside a comment would change what it is about."""
    return len(piece) > WIDTH or "\n" in piece or piece.startswith((";", "#|"))


def _words(pieces: list[str]) -> Iterator[str]:
    """Yield each token with the space before it, and with as many of its brackets as fit a line."""
    word = ""
    for piece in pieces:
        if piece == " " or len(word.removeprefix(" ")) + len(piece) > WIDTH:
            yield word
            word = ""
        word += piece
    yield word


def _align_comments(lines: list[_Line]) -> None:
    """Put the margin comments of neighbouring lines in one column, if they all fit there."""
    code = (line for line in lines if not line.code.lstrip().startswith(";"))
    for has_comment, group in groupby(code, lambda line: bool(line.comment)):
        if has_comment:
            run = list(group)
            column = max(line.end for line in run) + 1
            all_fit = all(column + len(line.comment[0]) <= WIDTH for line in run)
            for line in run:
                line.comment_column = column if all_fit else line.end + 1
