"""Boxes: nodes with all that their layout depends on, except the column at which they start."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise

from eshkol_lang.syntax.forms import CLOSERS
from eshkol_lang.syntax.nodes import Node
from eshkol_lang.syntax.reader import QUOTES
from eshkol_lang.syntax.styles import DATA, FILE, MARK, PHRASE, Style, is_name, style_of

_KEYWORD = re.compile(r"#?:.")
_CONNECTIVES = {".", ":", "=>"}
_SHORT_COMMENT = 40  # Code makes room for a margin comment of up to this length.


@dataclass(eq=False, slots=True)
class Box:
    node: Node
    style: Style | None = None
    is_statement: bool = False  # Whether it is in a form that always breaks.
    is_quasiquoted: bool = False
    reserve: int = 0  # The columns that closers and a comment take after it.
    flows: bool = False  # Whether it follows the item before on its line, if there is room.
    width: float = 0  # On one line. It is infinite if the node must break.
    items: list[Box] = field(default_factory=list)


def measure(node: Node, style: Style | None = None) -> Box:
    """Return the box of `node`, whose items are joined into phrases on the way."""
    boxes = [Box(node, style)]
    for box in boxes:  # The list grows, and so each box comes before its items.
        if box.node.items:
            _open(box)
            boxes += box.items
    for box in reversed(boxes):
        box.width = _width(box)
    return boxes[0]


def _open(box: Box) -> None:
    node, given = box.node, box.style
    if node.closer or given is FILE:
        if node.text == "{" and not box.is_quasiquoted:
            node.items = _punctuated(node.items)
        node.items = _phrased(_glued(node.items))
        _join_annotation(node)
        box.style = (given or style_of(node)) if node.code else DATA
        box.items = _styled(node, box.style)
        _let_flow([item for item in box.items if not item.node.is_comment], box.style)
    else:
        node.items = node.items if node.is_phrase else _phrased(node.items)
        box.style = PHRASE if node.is_phrase else MARK
        box.items = [Box(item, _passed_on(node, given)) for item in node.items]
    for item in box.items:
        item.is_quasiquoted = box.is_quasiquoted or node.text == "`"
    for item, following in pairwise(box.items):
        comment = following.node.text.partition("\n")[0]
        if following.node.is_margin_comment and len(comment) <= _SHORT_COMMENT:
            item.reserve = 1 + len(comment)
    box.items[-1].reserve = len(node.closer) + box.reserve


def _punctuated(row: list[Node]) -> list[Node]:
    """Move each comma, which reads as a mark on the next effect, to the end of the one before."""
    items = row[:1]
    for item in row[1:]:
        last = items[-1]
        if item.text == "," and (last.closer or last.text[0].isalpha()):
            last.closer += ","
            items += item.items
        else:
            items.append(item)
    return items


def _glued(items: list[Node]) -> list[Node]:
    """Make each `!` before a row a mark on it, unless it is the head of the form."""
    glued = items[:2]
    for item in items[2:]:
        last = glued[-1]
        if last.text == "!" and not last.items and item.text == "{" and not item.after_blank:
            last.items = [item]
        else:
            glued.append(item)
    return glued


def _phrased(items: list[Node]) -> list[Node]:
    """Join each keyword, connective and block comment to the code that follows it."""
    joined: list[Node] = []
    for item in items:
        while joined and not (item.is_comment or item.after_blank) and _leads(joined):
            lead = joined.pop()
            item = Node("", [lead, item], after_blank=lead.after_blank)
        joined.append(item)
    return joined


def _leads(items: list[Node]) -> bool:
    last = items[-1]
    if last.is_comment:
        return not last.ends_line
    return bool(_KEYWORD.match(last.text)) or (last.text in _CONNECTIVES and len(items) > 1)


def _join_annotation(node: Node) -> None:
    """Make one phrase of a result type and its row, so that they move to a new line together."""
    if node.head not in ("->", "define", "lambda"):
        return
    forms = [item for item in node.code if item.text != "#;"]
    match forms:
        case [Node("->"), *_, Node("{") as first, second]:
            holder = node
        case [Node("->"), *_, first, Node("!", [_]) as second]:
            holder = node
        case [Node("define" | "lambda"), _, Node("", [Node(":"), first]) as holder, second, _, *_]:
            if not (_looks_like_type(second) if _is_row(first) else _is_marked_row(second)):
                return
        case _:
            return
    at = node.items.index(second)
    if node.items[at - 1] in (first, holder) and not second.after_blank:
        del node.items[at]
        joined = Node("", [first, second], after_blank=first.after_blank)
        holder.items[holder.items.index(first)] = joined


def _is_row(node: Node) -> bool:
    return node.text == "{" or _is_marked_row(node)


def _is_marked_row(node: Node) -> bool:
    return node.text == "!" and bool(node.items)


def _looks_like_type(node: Node) -> bool:
    """Tell a type after a row from the start of the body, as `split_header` does."""
    if node.text in CLOSERS:
        return any(head.text[:1].isupper() or head.text == "->" for head in node.code[:1])
    return not node.items and is_name(node.text) and not _KEYWORD.match(node.text)


def _passed_on(node: Node, style: Style | None) -> Style | None:
    """Return the style inside a mark or a phrase that was itself given `style`."""
    if node.text in QUOTES:
        return DATA if node.text == "'" else None
    is_value = node.is_phrase and not node.items[0].is_comment
    return None if is_value and style is not DATA else style


def _styled(node: Node, style: Style) -> list[Box]:
    header, rest = iter(style.header), DATA if style is DATA else style.rest
    return [
        Box(item, None if item.is_comment else next(header, rest), is_statement=style.one_line == 0)
        for item in node.items
    ]


def _let_flow(items: list[Box], style: Style) -> None:
    """Mark the items that need no line of their own."""
    plain = [item.node for item in items[len(style.header) :] if not item.node.is_phrase]
    fills = len(plain) >= style.fills_from and all(node.is_atom for node in plain)
    for position, (previous, item) in enumerate(pairwise(items), 1):
        before, node = previous.node, item.node
        if position < len(style.header):
            item.flows = style.joins_header
        elif node.is_phrase or _is_link(node):
            item.flows = _is_link(node) or (_is_setting(before) and _is_setting(node))
        else:
            in_run = fills and position > len(style.header) and not before.is_phrase
            item.flows = in_run or node.text == "..."


def _is_link(node: Node) -> bool:
    """Tell whether `node` qualifies the item before it, as a type, row, guard or tail does."""
    if _is_marked_row(node):
        return True
    return node.is_phrase and node.items[0].text in (*_CONNECTIVES, ":when", "#:when")


def _is_setting(node: Node) -> bool:
    """Tell whether `node` is a keyword with an atom, or with a list or a table of them."""
    if not node.is_phrase or not _KEYWORD.match(node.items[0].text):
        return False
    return all(cell.is_atom for row in _elements(node.items[1]) for cell in _elements(row))


def _elements(node: Node) -> list[Node]:
    return node.items if node.text == "[" else [node]


def _width(box: Box) -> float:
    node = box.node
    if not node.items:
        return math.inf if node.ends_line or "\n" in node.text else len(node.text + node.closer)
    if any(item.after_blank or item.starts_line for item in node.items[1:]):
        return math.inf
    width = len(node.opener + node.closer) + sum(item.width + 1 for item in box.items) - 1
    return math.inf if _is_tall(box, width) else width


def _is_tall(box: Box, width: float) -> bool:
    """Tell whether convention breaks `box` even where it fits. A macro's template is let off."""
    assert box.style
    if box.is_statement and width > box.style.widest_statement:
        return True
    items = [item for item in box.node.code if not _is_link(item)]
    is_template = box.style is not FILE and any(item.text == "..." for item in items)
    return len(items) - len(box.style.header) > box.style.one_line and not is_template
