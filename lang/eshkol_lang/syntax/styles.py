"""The conventions: for each kind of form, the ways in which it may be broken over lines."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from eshkol_lang.syntax.nodes import Node
from eshkol_lang.syntax.numerals import parse_number

_BODY_INDENT, _HEADER_INDENT = 2, 4
_SHORT_HEAD = 4  # Breaking after `if`, `and` or `+` wins too little room to be worth its looks.


@dataclass(frozen=True, slots=True)
class Plan:
    """One way to break a form. Indents count from its opening bracket."""

    beside: int  # How many items stay on the first line.
    indent: int
    header: int = 0  # How many items take `header_indent` instead, if they start a line.
    header_indent: int = 0
    penalty: int = 0  # How many lines it must save to beat an earlier plan.
    is_last_resort: bool = False

    def indent_at(self, position: int) -> int:
        return self.header_indent if position < self.header else self.indent


@dataclass(frozen=True, eq=False)
class Style:
    """How a form breaks, and the styles of its items. An item with none is an expression."""

    plans: Callable[[Node, Style], Sequence[Plan]]
    header: tuple[Style | None, ...] = ()
    rest: Style | None = None
    one_line: float = math.inf  # The most items after the header that it may have on one line.
    widest_statement: float = math.inf  # The most columns that it may take as a line of a body.
    fills_from: float = math.inf  # From how many on its items share lines, if all are atoms.
    joins_header: bool = False  # Whether the items of its header may share a line.


def _stacked(node: Node, style: Style) -> Sequence[Plan]:
    return [Plan(1, len(node.opener))]


def _aligned(node: Node, style: Style) -> Sequence[Plan]:
    """Under the second item, or where that leaves too little room, under the first."""
    (hanging,), head = _stacked(node, style), node.code[0]
    if head.items:
        return [hanging]
    is_short = len(head.text) <= _SHORT_HEAD
    return [Plan(2, _past_head(node)), replace(hanging, penalty=2, is_last_resort=is_short)]


def _call(node: Node, style: Style) -> Sequence[Plan]:
    """A `lambda` that follows only atoms is the body of the call."""
    *leading, last = node.code
    plans = _aligned(node, style)
    if len(leading) < 2 or last.head != "lambda" or not all(item.is_atom for item in leading):
        return plans
    as_body = Plan(len(leading), _BODY_INDENT)
    return [as_body, *_last_resorts(plans)]


def _signature(node: Node, style: Style) -> Sequence[Plan]:
    usual, *others = _aligned(node, style)
    return [usual, *_last_resorts(others)]


def _paired(node: Node, style: Style) -> Sequence[Plan]:
    """A value beside its name or pattern, or under it if that takes fewer lines."""
    (below,) = _stacked(node, style)
    return [Plan(2, below.indent if node.code[0].items else _past_head(node)), below]


def _clause(node: Node, style: Style) -> Sequence[Plan]:
    is_brief = len(node.items) == 2 and not node.items[0].items
    return _paired(node, style) if is_brief else _stacked(node, style)


def _handling(node: Node, style: Style) -> Sequence[Plan]:
    """`resume` stays beside its operation, and `-> handler` beside its effect."""
    (below,), (first, *others) = _stacked(node, style), node.code
    if first.head == "return" or not others:
        return [below]
    counts = (3, 2) if others[0].text == "->" else (2,)
    usual, *narrow = (Plan(beside, below.indent) for beside in counts)
    return [usual, *_last_resorts([*narrow, below])]


def _cond(node: Node, style: Style) -> Sequence[Plan]:
    return [Plan(2, _past_head(node)), Plan(1, _BODY_INDENT, penalty=1)]


def _phrase(node: Node, style: Style) -> Sequence[Plan]:
    return [Plan(2, 0), Plan(1, 0, penalty=2)]


def _body(node: Node, style: Style) -> Sequence[Plan]:
    header = len(style.header)
    beside = header if style is _NAMED_LET else min(header, 2)
    usual = Plan(beside, _BODY_INDENT, header, _past_head(node))
    narrow = Plan(beside - 1, _BODY_INDENT, header, _HEADER_INDENT, is_last_resort=True)
    return [usual, narrow] if beside > 1 else [usual]


def _last_resorts(plans: Sequence[Plan]) -> Sequence[Plan]:
    return [replace(plan, is_last_resort=True) for plan in plans]


def _past_head(node: Node) -> int:
    return len(node.opener) + len(node.code[0].text + node.code[0].closer) + 1


def _form(*header: Style | None, rest: Style | None = None, one_line: float = 0) -> Style:
    """Return the style of a head, a `header` and a body."""
    return Style(_body, (None, *header), rest, one_line)


DATA = Style(_stacked, fills_from=0)
FILE = Style(_stacked, one_line=1)
PHRASE = Style(_phrase)
MARK = Style(_stacked)

_LIST = Style(_stacked, fills_from=0)
_CALL = Style(_call, (None,), fills_from=9)
_BINDING = Style(_paired, (DATA,))
_BINDINGS = Style(_stacked, rest=_BINDING)
_LET_BINDINGS = replace(_BINDINGS, one_line=1)
_PARAMETERS = replace(_BINDINGS, fills_from=0)
_SIGNATURE = replace(_CALL, plans=_signature, rest=_BINDING)
_CLAUSE = Style(_clause, (None,), one_line=1)
_DATA_CLAUSE = replace(_CLAUSE, header=(DATA,))
_LAMBDA_CLAUSE = replace(_CLAUSE, header=(_PARAMETERS,))
_HANDLERS = Style(_aligned, (None,), _CLAUSE, one_line=1)
_HANDLER_CLAUSE = Style(_handling, (_SIGNATURE,))
_HANDLER = replace(_HANDLERS, rest=_HANDLER_CLAUSE)
_NAMED_LET = _form(None, _BINDINGS)
_PROCEDURE = _form(_SIGNATURE)

_FORMS = {
    name: style
    for names, style in {
        "define define-type": _form(None, one_line=1),
        "define-values": _form(_PARAMETERS, one_line=1),
        "define-macro define-type-function": _PROCEDURE,
        "define-syntax define-record-type define-library module": _form(None),
        "lambda": _form(_PARAMETERS, one_line=1),
        "case-lambda": _form(rest=_LAMBDA_CLAUSE, one_line=1),
        "let let* letrec letrec* let-values let*-values": _form(_LET_BINDINGS),
        "let-syntax letrec-syntax parameterize": _form(_LET_BINDINGS),
        "begin": _form(one_line=1),
        "if": Style(_aligned, widest_statement=60),
        "provide require export": replace(_CALL, fills_from=0),
        "when unless while": _form(None),
        "cond cond-expand": Style(_cond, (None,), _CLAUSE, one_line=1),
        "case": _form(None, rest=_DATA_CLAUSE),
        "match": _form(None, rest=_CLAUSE),
        "syntax-rules": _form(DATA, rest=_CLAUSE),
        "guard": _form(_HANDLERS),
        "do": _form(_LET_BINDINGS, Style(_stacked)),
        "for for*": _form(_BINDINGS),
        "for/list for*/list for/sum for/and for/or": _form(_BINDINGS, one_line=1),
        "for/fold for*/fold": replace(_form(_BINDINGS, _BINDINGS), joins_header=True),
        "with-region borrow with-handler": _form(None, one_line=1),
        "define-effect": _form(None, one_line=math.inf),
        "define-handler": _form(_SIGNATURE, rest=_HANDLER_CLAUSE),
    }.items()
    for name in names.split()
}


def style_of(expression: Node) -> Style:
    """Return the style of an expression in brackets, going by how it starts."""
    first, *others = expression.code
    if expression.text.startswith("#"):
        return DATA
    if first.items or not others or not is_name(first.text):
        return _LIST
    if expression.text != "(":
        is_typed = others[0].is_phrase and others[0].items[0].text == ":"
        return _BINDING if is_typed or len(others) == 1 else _LIST
    if first.text == "let" and not others[0].closer and others[0].text != ",":
        return _NAMED_LET
    if first.text == "define" and others[0].closer:
        return _PROCEDURE
    if first.text == "handler" and any(map(_is_handler_clause, others)):
        return _HANDLER
    return _FORMS.get(first.text, _CALL)


def _is_handler_clause(node: Node) -> bool:
    """`handler` is also a common name for a procedure, whose calls have no clauses."""
    texts = [item.text for item in node.code]
    return bool(node.closer) and len(texts) > 1 and (texts[0] == "(" or texts[1] == "->")


def is_name(token: str) -> bool:
    return token[0] not in '"#' and parse_number(token) is None
