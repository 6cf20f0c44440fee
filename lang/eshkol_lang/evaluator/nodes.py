"""The core language: what is left when macros are expanded and names are resolved."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, TypeGuard

from eshkol_lang.errors import Span

if TYPE_CHECKING:
    from eshkol_lang.evaluator.procedures import Lambda
    from eshkol_lang.evaluator.scope import Cell, Local


@dataclass(frozen=True, eq=False)
class Constant:
    value: Any


@dataclass(frozen=True, eq=False)
class Read:
    variable: Local | Cell
    span: Span | None = None


@dataclass(frozen=True, eq=False)
class Write:
    """`set!`, or a definition if it `defines`."""

    variable: Local | Cell
    value: Node
    span: Span | None = None
    defines: bool = False


@dataclass(frozen=True, eq=False)
class If:
    """`check` sets `fork`, which goes on from a test that is not decided."""

    test: Node
    then: Node
    otherwise: Node
    span: Span | None = None
    fork: Any = None


@dataclass(frozen=True, eq=False)
class Begin:
    steps: Sequence[Node]


@dataclass(frozen=True, eq=False)
class Function:
    code: Lambda
    parameters: Sequence[Local]
    body: Node


@dataclass(frozen=True, eq=False)
class Apply:
    operator: Node
    operands: Sequence[Node]
    span: Span | None = None


@dataclass(frozen=True, eq=False)
class Let:
    """Bindings made in order. `let` and `let*` differ only in the names that each value sees."""

    bindings: Sequence[tuple[Local, Node]]
    body: Node


@dataclass(frozen=True, eq=False)
class Block:
    """Variables that the body defines, and that can see each other."""

    variables: Sequence[Local]
    body: Node


@dataclass(frozen=True, eq=False)
class Within:
    """`body`, run by the method `around` of what `watcher` gives, such as a check of its result."""

    watcher: Node
    body: Node


Node = Constant | Read | Write | If | Begin | Function | Apply | Let | Block | Within


def inside(part: Any) -> Iterator[Node]:
    """Yield every node in `part`."""
    if isinstance(part, Node):
        yield part
        if not isinstance(part, Constant):
            yield from inside([getattr(part, field.name) for field in fields(part)])
    elif isinstance(part, list | tuple):
        for each in part:
            yield from inside(each)


def last(node: Node) -> Node:
    while isinstance(node, Let | Block | Within | Begin):
        node = node.steps[-1] if isinstance(node, Begin) else node.body
    return node


def tails(node: Node) -> Iterator[Node]:
    """Yield what stands in tail position."""
    if isinstance(node := last(node), If):
        yield from tails(node.then)
        yield from tails(node.otherwise)
    else:
        yield node


def reads(node: Node, variable: Local | Cell) -> bool:
    return isinstance(node, Read) and node.variable is variable


def is_call_of(node: Node, name: Local | Cell) -> TypeGuard[Apply]:
    return isinstance(node, Apply) and reads(node.operator, name)
