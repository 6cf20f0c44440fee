"""The formatter: a file laid out again, with its comments and the spelling of its tokens."""

from __future__ import annotations

import codecs
import re

from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.syntax.boxes import measure
from eshkol_lang.syntax.fitting import fit
from eshkol_lang.syntax.forms import Form
from eshkol_lang.syntax.layout import flat
from eshkol_lang.syntax.nodes import Node, parse
from eshkol_lang.syntax.page import render
from eshkol_lang.syntax.reader import decode, read
from eshkol_lang.syntax.styles import FILE

_ENCODINGS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    b"": "utf-8",
}


def format_file(name: str, content: bytes) -> bytes:
    """Return a file's bytes formatted, in its own encoding and with its own line endings."""
    source = decode(name, content)
    forms, nodes = read(source), parse(source)
    text = render(fit(measure(Node("", nodes), FILE))) + "\n" if nodes else ""
    mark = next(filter(content.startswith, _ENCODINGS))
    if re.match(r"[^\n]*\r\n", content.decode(_ENCODINGS[mark])):
        text = text.replace("\n", "\r\n")
    formatted = mark + text.encode(_ENCODINGS[mark])
    if formatted != content and not _reads_as(decode(name, formatted), forms):
        message = f"formatting {name} would change its meaning, so it is left as it is"
        raise EshkolError("format", message, hint="this is a bug in eshkol-port; please report it")
    return formatted


def _reads_as(source: Source, forms: list[Form]) -> bool:
    try:
        return list(map(flat, read(source))) == list(map(flat, forms))
    except EshkolError:
        return False
