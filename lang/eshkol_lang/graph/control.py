"""Branches and loops as nodes that hold subgraphs.

A subgraph may read any value or size of the graphs around it. These ops are never run: an importer
prints them as Eshkol's own forms, and an exporter gets them from those forms.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import Recorder, current_recorder
from eshkol_lang.ops.containers import optional
from eshkol_lang.tensors import containers, dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, as_abstract, literal
from eshkol_lang.tensors.containers import Container, ListType, OptionalType, Type, full_type
from eshkol_lang.tensors.op import Call, Op, handling, op
from eshkol_lang.tensors.parameters import Mask, Operand, Tensors
from eshkol_lang.tensors.sizes import Size

Values = Sequence[Any]
"""Each is an abstract value, a tuple of them for a list, or None for one that is absent."""


@op("if")
def BRANCH(test: Mask, then: object, otherwise: object) -> Any:
    """The outputs of one of two subgraphs."""


@op("loop")
def LOOP(count: Operand | None, going: Mask | None, states: Tensors, body: object) -> Any:
    """The last states. `body` takes the turn's number and the states, and gives the next states.

    If there is a `going`, the body gives the next one first.
    """


@op("scan")
def SCAN(states: Tensors, sequences: Tensors, body: object, reverse: bool) -> Any:
    """`body` takes the states and a row of each sequence, and gives the states and new rows."""


@op("list")
def LIST(items: Tensors) -> Any:
    """The tensors as a list."""


@op("nothing")
def NOTHING(type_: object) -> Any:
    """An empty list or an absent value."""


def _record(control: Op, types: Sequence[Type], **arguments: Any) -> list[Abstract]:
    results = [containers.instance(each) for each in types]
    current_recorder().add(Call(control, arguments), results)
    return results


def nothing(type_: ListType | OptionalType) -> Abstract:
    result = containers.instance(type_)
    current_recorder().add(Call(NOTHING, {"type_": type_}), result)
    return result


def as_one_value(value: Any, type_: Type | None = None) -> Abstract:
    """Return one of `Values` as an abstract value, which is of `type_` if that is given."""
    own = full_type(value)
    type_ = type_ or own
    if own == OptionalType(None):
        return nothing(type_)  # type: ignore[arg-type]
    if isinstance(type_, OptionalType) and not isinstance(own, OptionalType):
        return optional(as_one_value(value, type_.inner))
    if own == ListType(None):
        return nothing(ListType(containers.dtype_in(type_) if type_ != own else None))
    if not isinstance(value, tuple):
        return as_abstract(value)
    result = containers.instance(own)
    current_recorder().add(Call(LIST, {"items": tuple(map(as_one_value, value))}), result)
    return result


class Subgraph:
    """A graph that is being recorded inside the current one."""

    def __init__(self) -> None:
        outer = current_recorder()
        self.graph = Graph(weights=outer.graph.weights, since=sizes.mark())
        self.recorder = Recorder(self.graph, outer)

    @contextmanager
    def recording(self) -> Iterator[None]:
        with handling(self.recorder):
            yield

    def run(self, body: Callable[..., Values], *arguments: Any) -> Values:
        with self.recording():
            return body(*arguments)

    def parameter(self, name: str, value: Any) -> Any:
        while name in self.graph.inputs:
            name += "_"
        self.graph.inputs[name] = value
        return value

    def types(self, values: Values) -> list[Type]:
        return [containers.seen_outside(full_type(x), self.graph.since) for x in values]

    def close(self, values: Values, types: Sequence[Type | None]) -> Graph:
        with self.recording():
            outputs = self.recorder.checked([*map(as_one_value, values, types)])
        self.graph.outputs = {str(position): x for position, x in enumerate(outputs)}
        self.graph.remove_dead_nodes()
        return self.graph


Side = tuple[Subgraph, Values]


def side(body: Callable[[], Values]) -> Side:
    return (subgraph := Subgraph()), subgraph.run(body)


def branch(test: Abstract, then: Side, otherwise: Side) -> list[Abstract]:
    """Return the values of the side that the boolean scalar `test` chooses."""
    first, second = (subgraph.types(values) for subgraph, values in (then, otherwise))
    rules.require(len(first) == len(second), "has branches with different numbers of results")
    types = list(map(containers.join, first, second))
    bodies = (subgraph.close(values, types) for subgraph, values in (then, otherwise))
    return _record(BRANCH, types, test=test, then=next(bodies), otherwise=next(bodies))


def _settled(
    states: Mapping[str, Any], turn: Callable[[Subgraph, list[Type]], tuple[Values, Values]]
) -> tuple[Subgraph, list[Type], Values, Values]:
    """Record a turn again until the types of the states that it gives are those that it takes."""
    types = [full_type(state) for state in states.values()]
    while True:
        following, others = turn(subgraph := Subgraph(), types)
        rules.require(len(following) == len(types), "has a body that gives too few states")
        wider = list(map(containers.join, types, subgraph.types(following)))
        if wider == types:
            return subgraph, types, following, others
        types = wider


def _parameters(subgraph: Subgraph, names: Sequence[str], types: Sequence[Type]) -> list[Abstract]:
    pairs = zip(names, types, strict=True)
    return [subgraph.parameter(name, containers.instance(type_)) for name, type_ in pairs]


def loop(
    count: Abstract | None,
    going: Abstract | None,
    states: Mapping[str, Any],
    body: Callable[[Size, list[Abstract]], tuple[Any, Values]],
) -> list[Abstract]:
    """Return the states after `count` turns, or once `going` is false.

    `body` gives whether to go on, and the next states.
    """

    def turn(subgraph: Subgraph, types: list[Type]) -> tuple[Values, Values]:
        counter = subgraph.parameter("i", sizes.variable())
        more, following = subgraph.run(body, counter, _parameters(subgraph, [*states], types))
        return following, [] if going is None else [more]

    subgraph, types, following, more = _settled(states, turn)
    graph = subgraph.close([*more, *following], [*[None] * len(more), *types])
    starts = tuple(map(as_one_value, states.values(), types))
    return _record(LOOP, types, count=count, going=going, states=starts, body=graph)


def scan(
    states: Mapping[str, Any],
    sequences: Mapping[str, Abstract],
    body: Callable[..., Values],
    *,
    reverse: bool = False,
) -> list[Abstract]:
    """Return the last states, and then each further result of `body` stacked."""
    length = length_of(list(sequences.values()))
    rows = [TensorType(x.dtype, x.shape[1:]) for x in sequences.values()]

    def turn(subgraph: Subgraph, types: list[Type]) -> tuple[Values, Values]:
        results = subgraph.run(body, *_parameters(subgraph, [*states, *sequences], [*types, *rows]))
        return results[: len(states)], results[len(states) :]

    subgraph, types, following, new_rows = _settled(states, turn)
    stacked = [_stacked(length, row) for row in subgraph.types(new_rows)]
    return _record(
        SCAN,
        [*types, *stacked],
        states=tuple(map(as_one_value, states.values(), types)),
        sequences=tuple(sequences.values()),
        body=subgraph.close([*following, *new_rows], [*types, *[None] * len(new_rows)]),
        reverse=reverse,
    )


def length_of(sequences: Sequence[Any]) -> sizes.Dim:
    rules.require(sequences, "needs a sequence to walk along")
    has_rows = all(x.ndim and not isinstance(x, Container) for x in sequences)
    rules.require(has_rows, "needs sequences of rank 1 or more")
    length = sequences[0].shape[0]
    for other in sequences[1:]:
        length = rules.unify(length, other.shape[0], "lengths of its sequences")
    return length


def _stacked(length: sizes.Dim, row: Type) -> TensorType:
    if not isinstance(row, TensorType):
        raise rules.Mismatch(f"can stack only tensors of one rank, but got a {row}")
    return TensorType(row.dtype, (length, *row.shape))


def truth(test: Any) -> Abstract:
    """Return a boolean, or a tensor of one, as a tensor of rank 0."""
    return literal(test, dtypes.BOOL) if isinstance(test, bool) else ops.reshape(test, [])
