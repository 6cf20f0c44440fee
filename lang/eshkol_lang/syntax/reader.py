"""The reader: text to forms."""

from __future__ import annotations

import codecs
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from eshkol_lang import limits
from eshkol_lang.data import Bytevector, Char, Keyword, Pair, Symbol, Vector
from eshkol_lang.errors import EshkolError, Source, Span
from eshkol_lang.syntax.forms import CLOSERS, Atom, Form, Group, Name, is_name, to_datum
from eshkol_lang.syntax.numerals import parse_number

CHARACTER_NAMES = {
    "alarm": "\a",
    "backspace": "\b",
    "delete": "\x7f",
    "escape": "\x1b",
    "newline": "\n",
    "null": "\0",
    "return": "\r",
    "space": " ",
    "tab": "\t",
}
ESCAPES = {"a": "\a", "b": "\b", "n": "\n", "r": "\r", "t": "\t"}
QUOTES = {"'": "quote", "`": "quasiquote", ",": "unquote", ",@": "unquote-splicing"}
WORD = r"""[^\s()\[\]{}";|`,'][^\s()\[\]{}";|`,]*"""

_BOOLEANS = {"#t": True, "#true": True, "#f": False, "#false": False}
_TOKEN = re.compile(
    rf"""(?P<blank> \s+ )
       | (?P<comment> ;[^\n]* | \A\#![/ ][^\n]* | \#\| )
       | (?P<open> [(\[{{] | \#\( | \#u8\( )
       | (?P<close> [)\]}}] )
       | (?P<prefix> ' | ` | ,@ | , | \#; | \#[0-9]+= )
       | (?P<reference> \#[0-9]+\# )
       | (?P<string> "(?:[^"\\]|\\.)*" )
       | (?P<barred> :?\|(?:[^|\\]|\\.)*\| )
       | (?P<character> \#\\.[^\s()\[\]{{}}";]* )
       | (?P<word> {WORD} )""",
    re.VERBOSE | re.DOTALL,
)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]+);|[ \t]*\n[ \t]*|(.))", re.DOTALL)
_INTERPOLATION = re.compile(r"\\.|~~\{|~\{([^}]*)\}", re.DOTALL)
_COMMENT_MARK = re.compile(r"#\||\|#")
_BYTE_ORDER_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)


class IncompleteInput(EshkolError):
    """The text ends inside a form."""


@dataclass
class _Open:
    """A bracket or a quote mark that waits for its contents."""

    mark: str
    span: Span
    tokens_before: int
    items: list[Form] = field(default_factory=list)


@dataclass(eq=False)
class _Unfinished:
    """Stands for a labelled datum inside itself, until all of it has been read."""

    is_used: bool = False


class _Labels(dict[str, Any]):
    """The data that have labels. `tokens` counts as if each reference were written out."""

    def __init__(self, *, are_code: bool) -> None:
        self.tokens, self.lengths = 0, dict[str, int]()
        problem = "these labels repeat too much"
        self.repeats = limits.Budget(limits.MACROS, problem) if are_code else None


def decode(name: str, content: bytes) -> Source:
    """Return the source in a file's bytes, whatever its byte-order mark and line endings."""
    try:
        text = content.decode("utf-16" if content.startswith(_BYTE_ORDER_MARKS) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise EshkolError(
            "encoding", f"line {line} of {name} is not UTF-8", hint="save the file as UTF-8"
        ) from None
    return Source(name, re.sub(r"\r\n?", "\n", text))


def read(source: Source) -> list[Form]:
    """Return every form in `source`."""
    return list(read_from(source, 0))


def read_from(source: Source, position: int, *, as_data: bool = False) -> Iterator[Form]:
    """Yield the forms that follow `position`, reading no further than each one's end.

    What is read `as_data` will not be expanded: it may nest to any depth, and has no `~{…}`.
    """
    pending: list[_Open] = []
    labels = _Labels(are_code=not as_data)
    for kind, span in tokens(source, position):
        if kind == "comment":
            continue
        labels.tokens += 1
        if kind in ("open", "prefix"):
            pending.append(_Open(span.text, span, labels.tokens))
            if not as_data:
                limits.NESTING.check(len(pending), "forms nest too deeply here", span)
            if span.text.endswith("="):
                labels[span.text[:-1]] = _Unfinished()
            continue
        if kind == "close":
            form = _close(pending, span)
        elif kind == "reference":
            form = _reference(span, labels)
        else:
            form = _template(span) if kind == "string" and not as_data else _ATOMS[kind](span)
        while pending and pending[-1].mark not in (*CLOSERS, "#;"):
            form = _prefixed(pending.pop(), form, span.end, labels)
        if not pending:
            yield form
        elif pending[-1].mark == "#;":
            pending.pop()
        else:
            pending[-1].items.append(form)
    if pending:
        raise _unclosed(pending)


def _prefixed(opened: _Open, form: Form, end: int, labels: _Labels) -> Form:
    """Return `form` under a quote mark, or under a label such as `#0=`."""
    prefix = opened.span
    whole = Span(prefix.source, prefix.start, end)
    if prefix.text in QUOTES:
        return Group((Name(Symbol(QUOTES[prefix.text]), prefix), form), whole)
    label, datum = prefix.text[:-1], to_datum(form)
    stand_in, labels[label] = labels[label], datum
    labels.lengths[label] = labels.tokens - opened.tokens_before
    if isinstance(datum, _Unfinished) or not isinstance(stand_in, _Unfinished):
        raise _error(prefix, f"the label {prefix.text} needs one datum of its own")
    if stand_in.is_used:
        _tie(datum, stand_in)
    return Atom(datum, whole)


def _reference(span: Span, labels: _Labels) -> Form:
    if (label := span.text[:-1]) not in labels:
        raise _error(span, f"no datum before this has the label {label}=")
    if isinstance(labels[label], _Unfinished):
        labels[label].is_used = True
    elif labels.repeats:
        labels.repeats.spend(labels.lengths[label], span)
        labels.tokens += labels.lengths[label]
    return Atom(labels[label], span)


def _tie(datum: Any, stand_in: _Unfinished) -> None:
    """Put `datum` wherever it holds its own stand-in."""
    waiting, seen = [datum], set()
    while waiting:
        if isinstance(place := waiting.pop(), Pair | Vector) and place not in seen:
            seen.add(place)
            place.restore([datum if part is stand_in else part for part in place.contents()])
            waiting += place.contents()


def tokens(source: Source, position: int = 0) -> Iterator[tuple[str, Span]]:
    """Yield the kind and the place of each token and comment that follows `position`."""
    while position < len(source.text):
        token = _TOKEN.match(source.text, position)
        if token is None:
            span = Span(source, position, position + 1)
            raise IncompleteInput("syntax", f"this {span.text} is never closed", span=span)
        span = Span(source, *token.span())
        if token[0] == "#|":
            span = Span(source, position, _comment_end(span))
        position = span.end
        if token.lastgroup != "blank":
            yield str(token.lastgroup), span


def _comment_end(opener: Span) -> int:
    depth = 0
    for mark in _COMMENT_MARK.finditer(opener.source.text, opener.start):
        depth += 1 if mark[0] == "#|" else -1
        if depth == 0:
            return mark.end()
    raise IncompleteInput("syntax", "this comment is never closed", span=opener, hint="add |#")


def _close(pending: list[_Open], closer: Span) -> Form:
    if not pending:
        raise _error(closer, f"this {closer.text} closes nothing", "remove it")
    opened = pending.pop()
    if opened.mark not in CLOSERS:
        raise _error(opened.span, f"nothing follows this {opened.mark}")
    if CLOSERS[opened.mark] != closer.text:
        message = f"this {opened.mark} is closed by the {closer.text} at {closer}"
        raise _error(opened.span, message, f"close it with {CLOSERS[opened.mark]}")
    items, tail, whole = opened.items, None, Span(closer.source, opened.span.start, closer.end)
    if opened.mark == "#u8(":
        return Atom(Bytevector(map(_byte, items)), whole)
    dots = [item for item in items if is_name(item, ".") and item.span and item.span.text == "."]
    if dots:
        if len(items) < 3 or dots[0] is not items[-2] or dots[1:] or opened.mark == "#(":
            raise _error(dots[0].span, "a dot belongs before the last element of a list")
        items, tail = items[:-2], items[-1]
        if isinstance(tail, Group) and tail.opener == "(":
            items, tail = [*items, *tail.items], tail.tail
    return Group(tuple(items), whole, opened.mark, tail)


def _byte(form: Form) -> int:
    if isinstance(form, Atom) and type(form.value) is int and 0 <= form.value <= 255:
        return form.value
    raise _error(form.span, "a bytevector holds integers from 0 to 255")


def _unclosed(pending: list[_Open]) -> IncompleteInput:
    opened = pending[-1]
    if opened.mark not in CLOSERS:
        return IncompleteInput("syntax", f"nothing follows this {opened.mark}", span=opened.span)
    span = _first_to_overrun(opened.span, opened.items)
    message = f"this {span.text} is never closed"
    return IncompleteInput("syntax", message, span=span, hint=f"add a {CLOSERS[span.text]}")


def _first_to_overrun(opener: Span, items: list[Form]) -> Span:
    """Return the bracket that lacks its closer, going by indentation.

    The form that lost its closer took its parent's, so it holds a line that starts no further
    right than it does itself.
    """
    while items and isinstance(last := items[-1], Group) and last.span:
        spans = [item.span for item in last.items if item.span]
        text, column = opener.source.text, last.span.column
        starts = (last.span.start, *(span.start for span in spans))
        first_on_line = (
            b for a, b in zip(starts, spans, strict=False) if "\n" in text[a : b.start]
        )
        if not text.startswith(last.opener, starts[0]) or all(
            span.column > column for span in first_on_line
        ):
            break
        opener = Span(opener.source, last.span.start, last.span.start + len(last.opener))
        items = list(last.items)
    return opener


def _unescape(span: Span, text: str) -> str:
    def replace(escape: re.Match[str]) -> str:
        if escape[1]:
            return _code_point(span, escape[1])
        letter = escape[2] or ""
        if letter and letter not in ESCAPES and letter not in '\\"|':
            raise _error(span, f"unknown escape \\{letter}", "write \\\\ for a backslash")
        return ESCAPES.get(letter, letter)

    return _ESCAPE.sub(replace, text)


def _code_point(span: Span, digits: str) -> str:
    code = int(digits, 16)
    if code > sys.maxunicode or 0xD800 <= code <= 0xDFFF:
        raise _error(span, f"there is no character with the code {digits}")
    return chr(code)


def _string(span: Span) -> Form:
    return Atom(_unescape(span, span.text[1:-1]), span)


def _template(span: Span) -> Form:
    """Return a string, or if it has `~{expression}` in it, the call that builds it."""
    source, start, text = span.source, span.start + 1, ""
    parts: list[Form] = []
    for mark in _INTERPOLATION.finditer(source.text, start, span.end - 1):
        if mark[0] == "~~{":
            text, start = text + source.text[start : mark.start()] + "~{", mark.end()
        elif mark[1] is not None:
            before = _unescape(span, text + source.text[start : mark.start()])
            parts += [Atom(before, span), _embedded(Span(source, *mark.span(1)))]
            text, start = "", mark.end()
    rest = Atom(_unescape(span, text + source.text[start : span.end - 1]), span)
    return Group((Name(Symbol("string-interpolate"), span), *parts, rest), span) if parts else rest


def _embedded(span: Span) -> Form:
    if span.text.strip() and '"' not in span.text:
        form = next(read_from(span.source, span.start), None)
        if form and form.span and form.span.end == span.start + len(span.text.rstrip()):
            return form
    message = "~{…} in a string needs one expression, with no string in it"
    raise _error(span, message, "write ~~{ for the characters ~{")


def _barred(span: Span) -> Form:
    if span.text.startswith(":"):
        return Atom(Keyword(_unescape(span, span.text[2:-1])), span)
    return Name(Symbol(_unescape(span, span.text[1:-1])), span)


def _character(span: Span) -> Form:
    name = span.text[2:]
    if re.fullmatch("x[0-9a-fA-F]+", name):
        return Atom(Char(_code_point(span, name[1:])), span)
    if len(name) > 1 and name not in CHARACTER_NAMES:
        raise _error(span, f"there is no character named {name}")
    return Atom(Char(CHARACTER_NAMES.get(name, name)), span)


def _word(span: Span) -> Form:
    text = span.text
    if text in _BOOLEANS:
        return Atom(_BOOLEANS[text], span)
    if text[0] in "0123456789+-.#" and (number := parse_number(text)) is not None:
        return Atom(number, span)
    if keyword := re.fullmatch("#?:(.+)", text):
        return Atom(Keyword(keyword[1]), span)
    if text.startswith("#"):
        raise _error(span, f"{text} is not something that Eshkol reads")
    return Name(Symbol(text), span)


_ATOMS = {"string": _string, "barred": _barred, "character": _character, "word": _word}


def _error(span: Span | None, message: str, hint: str | None = None) -> EshkolError:
    return EshkolError("syntax", message, span=span, hint=hint)
