"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Graph
from eshkol_lang.ops import containers as lists
from eshkol_lang.tensors import containers, dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType, concrete, literal
from eshkol_lang.tensors.containers import Container, ListType
from eshkol_lang.tensors.sizes import Dim, Size
from eshkol_onnx_ops.sequences import element
from eshkol_onnx_ops.table import Body, Emitter, Unsupported, reads, writes

# Exporters write "no limit" as the greatest integer.
_ENDLESS = 2**62
_TRUE = control.truth(True)


def _is_true(test: Abstract | None) -> bool:
    return test is None or bool(concrete(test))


def _integer(size: Dim) -> Abstract:
    return literal(size, dtypes.I64)


@reads("If")
def _read_if(test: Abstract, *, then_branch: Body, else_branch: Body) -> list[Any]:
    test = test if set(test.shape) == {1} else control.truth(test)
    if (holds := concrete(test)) is not None:
        return (then_branch if holds else else_branch)()
    return control.branch(test, control.side(then_branch), control.side(else_branch))


@writes(control.BRANCH)
def _write_if(out: Emitter, test: Abstract, then: Graph, otherwise: Graph) -> Any:
    def side(graph: Graph) -> Any:
        return out.subgraph([], lambda inner: inner.inline(graph, []))

    branches = {"then_branch": side(then), "else_branch": side(otherwise)}
    return out.node("If", test, outputs=len(then.outputs), **branches)


class _Loop:
    """Runtimes end a loop when its body says so, even if it was given no first condition."""

    def __init__(self, body: Body, starts: Sequence[Any]) -> None:
        rules.require(len(body.inputs) == 2 + len(starts), "has a body with other inputs")
        self.body, self.states = body, body.named(starts, skip=2)
        self.ends_itself = False
        self.rows: list[Any] = []

        def survey(turn: Size, states: list[Abstract]) -> tuple[Abstract, list[Any]]:
            more, following, rows = self.turn(_integer(turn), states)
            self.ends_itself, self.rows = not _is_true(more), outside.types(rows)
            return more, following

        with (outside := control.Subgraph()).recording():
            last = control.loop(None, _TRUE, self.states, survey)
        self.has_only_tensors = not any(isinstance(state, Container) for state in last)

    def turn(self, number: Abstract, states: Sequence[Any]) -> tuple[Abstract, list, list]:
        results = self.body(number, _TRUE, *states)
        rules.require(len(results) > len(states), "has a body with too few outputs")
        more, *rest = results
        return control.truth(more), rest[: len(states)], rest[len(states) :]

    def as_scan(self, count: Abstract) -> list[Abstract]:
        def body(*values: Any) -> list[Any]:
            _, following, rows = self.turn(values[-1], values[:-1])
            return [*following, *rows]

        turns = ops.arange(0, ops.to_integer(count), dtype=dtypes.I64)
        return control.scan(self.states, {"i": turns}, body)

    def as_loop(self, count: Abstract | None, going: Abstract | None) -> list[Abstract]:
        """It gathers its rows in lists, because nothing says how many there will be."""
        split = len(self.states)

        def body(turn: Size, states: list[Abstract]) -> tuple[Abstract, list[Any]]:
            more, following, rows = self.turn(_integer(turn), states[:split])
            return more, [*following, *map(lists.list_insert, states[split:], rows)]

        gathered = {f"rows{'_' * n}": () for n in range(len(self.rows))}
        last = control.loop(count, going, {**self.states, **gathered}, body)
        return [*last[:split], *map(_stacked, last[split:], self.rows)]


def _stacked(rows: Abstract, row: Any) -> Abstract:
    rules.require(isinstance(row, TensorType), "gives rows that are not tensors of one rank")
    shape = (0, *(0 if size is None else size for size in row.shape))
    none = control.side(lambda: [ops.cast(ops.full(shape, False), row.dtype)])
    some = control.side(lambda: [lists.list_stack(rows)])
    (result,) = control.branch(ops.equal(lists.list_count(rows), 0), none, some)
    return result


@reads("Loop")
def _read_loop(
    count: Abstract | None = None, going: Abstract | None = None, *starts: Any, body: Body
) -> list[Abstract]:
    count = count and ops.reshape(count, [])
    going = going and control.truth(going)
    limit = None if count is None else concrete(count)
    count = None if limit is not None and limit >= _ENDLESS else count
    loop = _Loop(body, starts)
    if count is None and not loop.ends_itself and _is_true(going):
        raise Unsupported("neither a count nor a condition that ends it")
    if loop.ends_itself or count is None:
        return loop.as_loop(count, going or _TRUE)
    if not _is_true(going):
        count, limit = ops.where(going, count, 0), None
    if loop.has_only_tensors and (loop.rows or limit is not None):
        return loop.as_scan(count)
    return loop.as_loop(count, None)


def _loop_inputs(states: Sequence[Any]) -> list[Abstract]:
    return [Abstract(dtypes.I64, ()), Abstract(dtypes.BOOL, ()), *states]


@writes(control.LOOP)
def _write_loop(
    out: Emitter, count: Abstract | None, going: Abstract | None, states: Any, body: Graph
) -> Any:
    turn, running, *carried = inputs = _loop_inputs(list(body.inputs.values())[1:])

    def write(inner: Emitter) -> list[Abstract]:
        return [
            *[running] * (going is None),
            *inner.inline(body, [ops.unsqueeze(turn, 0), *carried]),
        ]

    body_graph = out.subgraph(inputs, write)
    return out.node("Loop", count, going or _TRUE, *states, body=body_graph, outputs=len(states))


def _moved(x: Abstract, source: int, target: int) -> Abstract:
    source, target = rules.axis(source, x.ndim), rules.axis(target, x.ndim)
    order = [axis for axis in range(x.ndim) if axis != source]
    return ops.permute(x, [*order[:target], source, *order[target:]])


def _flipped_if(is_on: Any, x: Abstract) -> Abstract:
    return ops.flip(x, 0) if is_on else x


def _each(values: Sequence[int] | None, count: int) -> Sequence[int]:
    rules.require(not values or len(values) == count, "has a list of the wrong length")
    return values or [0] * count


@reads("Scan", since=9)
def _read_scan(
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[Abstract]:
    split = len(inputs) - num_scan_inputs
    rules.require(0 <= split < len(inputs) == len(body.inputs), "has a body with other inputs")
    backwards = _each(scan_input_directions, num_scan_inputs)
    reverse = all(backwards)
    layouts = zip(inputs[split:], _each(scan_input_axes, num_scan_inputs), backwards, strict=True)
    sequences = [_flipped_if(bool(way) != reverse, _moved(x, axis, 0)) for x, axis, way in layouts]
    states, rows = body.named(inputs[:split]), body.named(sequences, skip=split)
    results = control.scan(states, rows, body, reverse=reverse)
    made = results[split:]
    axes, ways = _each(scan_output_axes, len(made)), _each(scan_output_directions, len(made))
    layouts = zip(made, axes, ways, strict=True)
    laid_out = (_moved(_flipped_if(bool(way) != reverse, x), 0, axis) for x, axis, way in layouts)
    return [*results[:split], *laid_out]


@reads("Scan")
def _read_batched_scan(
    lengths: Abstract | None,
    *inputs: Any,
    body: Body,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> list[Abstract]:
    """Opset 8 scans each example of a batch, up to its own length."""
    split, longest = len(inputs) - num_scan_inputs, inputs[-1].shape[1:2]

    def example(*values: Abstract) -> list[Abstract]:
        states, sequences = values[:split], values[split : len(inputs)]
        if lengths is not None:
            sequences = tuple(ops.slice_(x, [0, ops.to_integer(values[-1])]) for x in sequences)
        results = _read_scan(
            *states,
            *sequences,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        return [*results[:split], *(_padded_to(x, *longest) for x in results[split:])]

    return control.scan({}, body.named(inputs) | ({"length": lengths} if lengths else {}), example)


def _padded_to(x: Abstract, length: Dim) -> Abstract:
    widths = [(0, length - x.shape[0]), *[(0, 0)] * (x.ndim - 1)]
    return x if x.shape[0] == length else ops.pad(x, widths)


@writes(control.SCAN)
def _write_scan(out: Emitter, states: Any, sequences: Any, body: Graph, reverse: bool) -> Any:
    """This is a Loop, because runtimes' Scan takes no empty sequence and no state that grows."""
    length, split = control.length_of(sequences), len(states)
    turn, running, *carried = inputs = _loop_inputs(list(body.inputs.values())[:split])

    def write(inner: Emitter) -> list[Abstract]:
        at = ops.subtract(length - 1, turn) if reverse else turn
        return [running, *inner.inline(body, [*carried, *(ops.gather(x, at) for x in sequences)])]

    def stacked(rows: Any, row: Abstract) -> Any:
        shape = (length, *row.shape)
        if all(sizes.predates(size, body.since) for size in shape):  # Without turns it has none.
            rows = out.node("Reshape", rows, out.sizes(shape), allowzero=1)
        free = out.typed(rows, row.dtype, [sizes.variable() for _ in shape])
        return _flipped_if(reverse, free)

    graph, count = out.subgraph(inputs, write), len(body.outputs)
    results = out.node("Loop", out.sizes(length), _TRUE, *states, body=graph, outputs=count)
    return [*results[:split], *map(stacked, results[split:], list(body.outputs.values())[split:])]


@reads("SequenceMap")
def _read_map(*inputs: Any, body: Body) -> list[Any]:
    are_lists = [isinstance(containers.full_type(x), ListType) for x in inputs]

    def results(position: Dim) -> list[Any]:
        pairs = zip(inputs, are_lists, strict=True)
        return body(*(element(x, _integer(position)) if is_list else x for x, is_list in pairs))

    if isinstance(inputs[0], tuple) and inputs[0]:
        return list(zip(*map(results, range(len(inputs[0]))), strict=True))
    return control.loop(
        lists.list_count(inputs[0]),
        None,
        {f"mapped{'_' * n}": () for n in range(body.output_count)},
        lambda turn, made: (None, list(map(lists.list_insert, made, results(turn)))),
    )
