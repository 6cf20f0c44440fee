"""The table of rows.

A reader translates one ONNX node by calling ops on abstract tensors. Inputs are its positional
arguments and attributes its keywords, so a setting that moved from one to the other needs one
reader. An attribute that a reader does not name is refused unless it has its default value.

An operator outside the default domain is known by its full name, as in `com.microsoft.Gelu`.

A writer translates one call of an op. It makes ONNX nodes, or calls simpler ops.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.sizes import Dim

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_SIZES = 512


class Unsupported(Exception):
    """One use of a known operator that has no translation. The message names that use."""

    def __init__(self, use: str, hint: str | None = None) -> None:
        super().__init__(use)
        self.hint = hint


@dataclass(frozen=True)
class Reader:
    """`function` may also ask for `outputs`, the number that the node has, and for `opset`.

    It returns a value, or a list in which None is an output that it cannot give. A sequence of
    fixed length is a tuple. One that the user defines has `options` and gets only those: each is
    an attribute's name, with the keyword that it is passed by.
    """

    since: int
    function: Callable[..., Any]
    options: Mapping[str, str] | None = None

    @cached_property
    def keywords(self) -> Mapping[str, str]:
        return {x: x for x in self.signature.parameters} if self.options is None else self.options

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)


@dataclass(frozen=True)
class Body:
    """A graph attribute. Calling it records its nodes, and returns its outputs."""

    inputs: Sequence[str]
    output_count: int
    run: Callable[[Sequence[Any]], list[Any]]

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.run(arguments)

    def named(self, values: Sequence[Any], skip: int = 0) -> dict[str, Any]:
        """Return `values` by the names of the inputs that they are for."""
        return dict(zip(self.inputs[skip:], values, strict=False))


class Emitter(Protocol):
    """The ONNX graph that a writer adds to. Its inputs are abstract tensors or earlier results."""

    opset: int

    def node(
        self, op_type: str, *inputs: Any, outputs: int | None = None, **attributes: Any
    ) -> Any:
        """Add a node. Return its result, or a list of them if `outputs` is given.

        A node that the opset cannot express is refused, with the opset that can.
        """

    def typed(self, result: Any, dtype: dtypes.DType, shape: Sequence[Dim]) -> Abstract:
        """Return a node's result as a tensor that ops can be called on."""

    def subgraph(
        self, inputs: Sequence[Abstract], write: Callable[[Emitter], Sequence[Abstract]]
    ) -> Any:
        """Return a graph attribute. `write` adds its nodes, and returns its outputs."""

    def inline(self, graph: Graph, arguments: Sequence[Abstract]) -> list[Abstract]:
        """Add the nodes of a recorded subgraph, and return its outputs.

        The argument for a size is a vector of one element.
        """

    def sizes(self, sizes: Dim | Sequence[Dim]) -> Any:
        """Return sizes as an int64 scalar or vector."""

    def stored_transposed(self, weight: Abstract) -> Any | None:
        """Return the initializer whose transpose `weight` is, if there is one."""

    def weight_array(self, weight: Abstract) -> np.ndarray | None:
        """Return the elements of a weight or a literal, for an operator that takes attributes."""

    def is_finite(self, value: Abstract) -> bool:
        """Return whether `value` is made only from weights and finite numbers."""

    def needs_domain(self, domain: str, version: int) -> None:
        """Import a domain other than the default at `version` or later."""

    def needs_opset(self, opset: int, feature: str) -> None: ...


READERS: defaultdict[str, list[Reader]] = defaultdict(list)
WRITERS: dict[Op, Callable[..., Any]] = {}
FIXED_INPUTS: set[tuple[str, int]] = set()
WEIGHT_INPUTS: set[tuple[str, int]] = set()

store: ContextVar[Callable[[str, np.ndarray, str], Abstract]] = ContextVar("store")


def stored(name: str, array: np.ndarray, role: str) -> Abstract:
    """Return an attribute's data as the weight `name` of the node that is being read."""
    return store.get()(name, array, role)


def reads(
    *operators: str, since: int = 1, fixed: Sequence[int] = (), weights: Sequence[int] = ()
) -> Callable[[Function], Function]:
    """The floats stored at the input positions `fixed` never train; those at `weights` do."""

    def add(function: Function) -> Function:
        for operator in operators:
            READERS[operator].append(Reader(since, function))
            FIXED_INPUTS.update((operator, position) for position in fixed)
            WEIGHT_INPUTS.update((operator, position) for position in weights)
        return function

    return add


def writes(op: Op) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        WRITERS[op] = function
        return function

    return add


def reader_for(op_type: str, opset: int) -> Reader | None:
    """Return the newest reader that is not newer than `opset`."""
    older = [reader for reader in READERS.get(op_type, ()) if reader.since <= opset]
    return max(older, key=lambda reader: reader.since, default=None)


def same(op_type: str, op: Op) -> None:
    """Add the row of an operator that is `op`, with attributes named as its settings are."""

    def read(*inputs: Abstract, **attributes: Any) -> Any:
        return op(*inputs, **attributes)

    def write(out: Emitter, **arguments: Any) -> Any:
        tensors = [value for name, value in arguments.items() if op.parameters[name].kind]
        settings = {name: v for name, v in arguments.items() if not op.parameters[name].kind}
        return out.node(op_type, *tensors, **settings)

    read.__signature__ = inspect.signature(op.function)  # type: ignore[attr-defined]
    reads(op_type)(read)
    writes(op)(write)


def sizes_of(value: Abstract | Sequence[int]) -> list[Dim]:
    """Return the elements of an integer input, or an attribute, as sizes."""
    if not isinstance(value, Abstract):
        return list(value)
    if value.content is not None:
        return value.content.ravel().tolist()
    if all(size == 1 for size in value.shape):
        return [ops.to_integer(value)]
    vector = ops.reshape(value, [-1])
    if not isinstance(vector.shape[0], int):
        raise Unsupported("a list of sizes whose length is not fixed")
    if vector.shape[0] > _MOST_SIZES:
        raise Unsupported(f"a list of {vector.shape[0]:,} sizes that are computed at run time")
    return [ops.to_integer(ops.gather(vector, position)) for position in range(vector.shape[0])]


def fixed(value: Abstract | Sequence[Any], what: str) -> list[Any]:
    """Return the numbers in an input that must be a constant, or in an attribute."""
    if not isinstance(value, Abstract):
        return list(value)
    if value.content is None or value.holds_sizes:
        raise Unsupported(f"{what} computed at run time")
    return np.ravel(value.content).tolist()


def listed(axis: Any) -> Sequence[Dim]:
    return axis if isinstance(axis, Sequence) else [axis]


def compact(values: Sequence[Any]) -> Any:
    """Return the one value that all of `values` are, or else them all."""
    return values[0] if len(set(values)) == 1 else tuple(values)


def is_given(value: Abstract | Sequence[Any] | None) -> bool:
    """Return whether an optional list is there. An empty one counts as left out."""
    return value is not None and (
        0 not in value.shape if isinstance(value, Abstract) else bool(value)
    )
