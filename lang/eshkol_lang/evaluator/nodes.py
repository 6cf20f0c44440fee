"""The core language: what is left when macros are expanded and names are resolved."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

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
    test: Node
    then: Node
    otherwise: Node
    span: Span | None = None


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


Node = Constant | Read | Write | If | Begin | Function | Apply | Let | Block
