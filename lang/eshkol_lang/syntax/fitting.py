"""The choice of line breaks: of a form's plans, the one that overflows least in the fewest lines.

A box is laid out at most once for each column, so the time is linear in the size of the source.
"""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

from eshkol_lang.syntax.boxes import Box
from eshkol_lang.syntax.nodes import Node
from eshkol_lang.syntax.styles import Plan

WIDTH = 100
_CRAMPED_INDENT = WIDTH // 2  # A line that starts further right counts as three.
_DEEPEST_INDENT = 80


class Break(NamedTuple):
    indent: int
    after_blank: bool = False


@dataclass(slots=True)
class Layout:
    """Text, breaks, nodes that are not broken, and the layouts of those that are."""

    parts: list[str | Break | Node | Layout]
    end: int  # The column after it.
    overflows: int = 0
    lines: int = 0  # Beyond the first, with penalties.

    @property
    def cost(self) -> tuple[int, int]:
        return self.overflows, self.lines

    def write(self, text: str) -> None:
        self.parts.append(text)
        self.end += len(text)

    def start_line(self, indent: int, after_blank: bool = False) -> None:
        self.end = min(indent, _DEEPEST_INDENT)
        self.parts.append(Break(self.end, after_blank))
        self.overflows += indent > self.end
        self.lines += 3 if indent > _CRAMPED_INDENT else 1

    def add(self, inner: Layout) -> None:
        self.parts.append(inner)
        self.end = inner.end
        self.overflows += inner.overflows
        self.lines += inner.lines


# A search yields a box and a column, and is sent their layout. So no nesting is too deep.
_Request = tuple[Box, int]
_Search = Generator[_Request, Layout, Layout]


def fit(box: Box) -> Layout:
    """Return the best layout of `box` from the left edge."""
    known: dict[_Request, Layout] = {}
    waiting = [((box, 0), _best(box, 0))]
    answer = None
    while waiting:
        asked, search = waiting[-1]
        try:
            request = next(search) if answer is None else search.send(answer)
        except StopIteration as done:
            answer = known[asked] = done.value
            waiting.pop()
        else:
            if (answer := known.get(request)) is None:
                waiting.append((request, _best(*request)))
    return known[box, 0]


def _fits(box: Box, column: int) -> bool:
    return column + box.width + box.reserve <= WIDTH


def _best(box: Box, column: int) -> _Search:
    if _fits(box, column):
        return Layout([box.node], column + int(box.width))
    if not box.items:
        return _token(box, column)
    assert box.style
    usual, *others = box.style.plans(box.node, box.style)
    best = yield from _follow(usual, box, column)
    for plan in others:
        if best.overflows or (not plan.is_last_resort and best.lines > 1 + plan.penalty):
            other = yield from _follow(plan, box, column)
            best = other if other.cost < best.cost else best
    return best


def _token(box: Box, column: int) -> Layout:
    """Lay out a token that does not fit, or has several lines."""
    first, *others = (box.node.text + box.node.closer).split("\n")
    end = len(others[-1]) if others else column + len(first)
    is_excused = box.node.is_comment or len(first) > WIDTH
    overflows = not is_excused and max(column + len(first), end + box.reserve) > WIDTH
    return Layout([box.node], end, overflows, len(others))


def _follow(plan: Plan, box: Box, column: int) -> _Search:
    node = box.node
    layout = Layout([], column, lines=plan.penalty)
    layout.write(node.opener)
    position, previous, was_broken = 0, None, False
    for item in box.items:
        indent = column + (plan.indent_at(position) if position else len(node.opener))
        if previous:
            may_follow = position < plan.beside or (item.flows and _fits(item, layout.end + 1))
            if _stays_beside(previous, item.node, may_follow and not was_broken):
                layout.write(" ")
            else:
                layout.start_line(indent, item.node.after_blank)
        inner = yield item, min(layout.end, WIDTH)
        layout.add(inner)
        position += not item.node.is_comment
        previous, was_broken = item.node, inner.lines > 0
    if node.closer and node.items[-1].ends_line:
        layout.start_line(indent)
    layout.write(node.closer)
    return layout


def _stays_beside(previous: Node, node: Node, by_plan: bool) -> bool:
    """Comments and blank lines overrule the plan."""
    if previous.ends_line or node.after_blank:
        return False
    if node.is_comment:
        return not node.starts_line
    return previous.is_comment or by_plan
