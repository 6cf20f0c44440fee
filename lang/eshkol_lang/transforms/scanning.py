"""`scan`: a loop along the rows of tensors that stacks what each turn gives."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import ops, places
from eshkol_lang.data import List, Tensor, Values, make_list
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, boxed, is_number
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import is_recording, recording
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import Unfit, held, operand
from eshkol_lang.transforms import patterns, regions
from eshkol_lang.transforms.control_flow import can_stage
from eshkol_lang.transforms.regions import RETURN, Outcome, Region

library = Library()

_ROWS = "rows"

Turn = Callable[[Sequence[Any], Sequence[Any]], tuple[list[Any], list[Any]]]
"""From the states and a row of each sequence, to the next states and the arrays of new rows."""


@library.define("scan")
def _scan(f: Procedure, states: List, sequences: List, *, reverse: bool = False) -> List:
    """The last `states`, and then what else `f` gives, stacked, in one list.

    `f` is called with the states and a row of each of `sequences`, from the first row on or in
    `reverse`. It returns a list of the next states, and then any new rows. This compiles and
    exports as one loop.
    """
    starts, arrays = list(states), [_array(x, "as its sequences") for x in sequences]

    def turn(states: Sequence[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        result = machine.call(f, *states, *map(Tensor, rows))
        if not isinstance(result, List) or len(results := list(result)) < len(starts):
            wanted = f"a list that starts with {counted(len(starts), 'state')}"
            raise EshkolError("wrong-type", f"scan needs {wanted} from f, got {mention(result)}")
        return results[: len(starts)], [_array(x, "as new rows") for x in results[len(starts) :]]

    try:
        length = control.length_of(arrays)
        if is_recording():
            return make_list(_recorded(turn, starts, arrays, reverse))
        if length == 0:
            return make_list([*starts, *_no_rows(turn, starts, arrays)])
        if can_stage():
            with suppress(places.TraceStopped):
                return make_list(_rolled(turn, starts, arrays, reverse))
        if not isinstance(length, int):
            raise places.stop("a scan of a free length is transformed in")
        return make_list(_unrolled(turn, starts, arrays, length, reverse))
    except rules.Mismatch as objection:
        raise EshkolError("shape-mismatch", f"scan {objection}", hint=objection.hint) from None


def _array(value: Any, purpose: str) -> Any:
    if isinstance(value, Tensor):
        return value.array
    if not is_number(value):
        raise EshkolError("wrong-type", f"scan needs tensors {purpose}, got {mention(value)}")
    return as_array(numbers := operand(value), dtypes.in_effect(numbers.natural_dtype))


def _no_rows(turn: Turn, states: list[Any], arrays: list[Any]) -> list[Tensor]:
    """Nothing may run, so the rows' types come from a recording."""
    with recording(Graph()):
        stacked = [x.array for x in _recorded(turn, states, arrays, False)[len(states) :]]
    shapes = ([size if isinstance(size, int) else 0 for size in x.shape] for x in stacked)
    return [
        Tensor(ops.full(s, np.zeros((), x.dtype))) for s, x in zip(shapes, stacked, strict=True)
    ]


def _unrolled(
    turn: Turn, states: list[Any], arrays: list[Any], length: int, reverse: bool
) -> list[Any]:
    made, order = [], -1 if reverse else 1
    for position in range(length)[::order]:
        states, rows = turn(states, [ops.gather(x, position) for x in arrays])
        made.append(rows)
    rules.require(len(set(map(len, made))) == 1, "needs as many new rows from each turn")
    return [*states, *(Tensor(ops.stack(rows)) for rows in zip(*made[::order], strict=True))]


def _rolled(turn: Turn, states: list[Any], arrays: list[Any], reverse: bool) -> list[Any]:
    carrier = Procedure()
    start = pattern = regions.ending(carrier, Values(tuple(states)))
    slots = (patterns.Slot(Tensor, TensorType(x.dtype, x.shape[1:])) for x in arrays)
    row_pattern = {_ROWS: patterns.Nest(Values(tuple(slots)))}

    def step(given: Outcome, k: Frame) -> Step:
        rows = [row.array for row in given[_ROWS].items]
        following, made = turn(regions.perform(given)[carrier].items[1].items, rows)
        ends = regions.ending(carrier, Values(tuple(following)))
        ends |= regions.ending(RETURN, Values(tuple(map(Tensor, made))))
        return machine.give(regions.Ended(ends), k)

    while True:
        region = Region(step, given=pattern | row_pattern)
        if RETURN not in region.pattern:
            raise places.stop("every turn of a scan fails in")
        carried = {key: part for key, part in region.pattern.items() if key is not RETURN}
        wider = regions.unify(pattern, carried)
        if all(part is pattern.get(key) for key, part in wider.items()):
            break
        pattern = wider

    def body(carried: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
        outcome = region.run([*carried, *rows])
        return regions.take(pattern, outcome), [x.array for x in outcome[RETURN].items[1].items]

    def scanned() -> Any:
        rows = [*map(jnp.asarray, arrays)]
        return jax.lax.scan(partial(body), regions.take(pattern, start), rows, reverse=reverse)

    last, stacked = as_op("scan", scanned)
    ends = regions.perform(regions.fill(pattern, last))
    return [*ends[carrier].items[1].items, *map(Tensor, stacked)]


def _recorded(turn: Turn, states: list[Any], arrays: list[Any], reverse: bool) -> list[Any]:
    def value_of(state: Any) -> Any:
        with suppress(Unfit):
            return held(state)
        raise places.stop(f"a state of scan is {mention(state)} in", "make each state a tensor")

    def body(*values: Any) -> list[Any]:
        with places.tracing("exported"):
            following, rows = turn([*map(boxed, values[: len(states)])], values[len(states) :])
        return [*map(value_of, following), *rows]

    results = control.scan(
        {f"state_{position}": value_of(x) for position, x in enumerate(states)},
        {f"row_{position}": control.as_one_value(x) for position, x in enumerate(arrays)},
        body,
        reverse=reverse,
    )
    return [*map(boxed, results)]
