"""Faults in a user's input, and the place in the source that they point at."""

from __future__ import annotations

import difflib
import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

_EXCERPT_WIDTH = 160


@dataclass(frozen=True, eq=False)
class Source:
    """A text of Eshkol. Errors pass over a `library` text and point at the code that called it."""

    name: str
    text: str
    library: bool = False


@dataclass(frozen=True, slots=True)
class Span:
    """The characters from `start` up to `end` of a source."""

    source: Source
    start: int
    end: int

    @property
    def line(self) -> int:
        return self.source.text.count("\n", 0, self.start) + 1

    @property
    def column(self) -> int:
        return self.start - self.source.text.rfind("\n", 0, self.start)

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]

    def encloses(self, other: Span) -> bool:
        return self.source is other.source and self.start <= other.start and other.end <= self.end

    def __str__(self) -> str:
        return f"{self.source.name}:{self.line}:{self.column}"

    def excerpt(self, label: str | None) -> list[str]:
        """Return the span's first line, and under it a line of carets that ends in `label`."""
        indent = self.column - 1
        text = self.source.text[self.start - indent :].partition("\n")[0].replace("\t", " ")
        hidden = max(0, indent - _EXCERPT_WIDTH // 2) if len(text) > _EXCERPT_WIDTH else 0
        text, indent = text[hidden : hidden + _EXCERPT_WIDTH], indent - hidden
        carets = "^" * max(1, min(self.end - self.start, len(text) - indent))
        margin = " " * len(str(self.line))
        return [
            f" {self.line} | {text}",
            f" {margin} | {' ' * indent}{carets} {label or ''}".rstrip(),
        ]


class _Site(threading.local):
    """The call in the user's source that this thread made last."""

    span: Span | None = None
    invocation: Any = None  # See `evaluator.invocations`.


site = _Site()


class EshkolError(Exception):
    """Input that was refused: what is wrong, where, and what to do about it.

    Any other exception is a bug of ours.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        hint: str | None = None,
        span: Span | None = None,
        label: str | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.hint = hint
        self.span = span
        self.label = label
        self.callers: list[str] = []

    def __str__(self) -> str:
        return self.described("error")

    def described(self, severity: str) -> str:
        lines = [f"{severity}[{self.code}]: {self.message}"]
        if self.span:
            lines += [f"  --> {self.span}", *self.span.excerpt(self.label)]
        elif self.label:
            lines.append(f"  {self.label}")
        lines += [f"  {caller}" for caller in self.callers]
        if self.hint:
            lines.append(f"hint: {self.hint}")
        return "\n".join(lines)


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """Return a hint with the known name that is closest to `name`, if any is close."""
    matches = difflib.get_close_matches(name, list(known), n=1, cutoff=0.7)
    return f"did you mean {matches[0]}?" if matches else None


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Return `names` separated by commas, with a count in place of those beyond `limit`."""
    names = list(names)
    shown = ", ".join(map(str, names[:limit])) or "none"
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit} more"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
