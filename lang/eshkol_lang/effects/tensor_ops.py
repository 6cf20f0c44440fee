"""Tensor ops as an operation, `tensor-op`, that handlers written in Eshkol can take."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun

from eshkol_lang.data import List, Tensor, TracedList, make_list
from eshkol_lang.effects import performing, stack
from eshkol_lang.effects.definitions import Operation
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, boxed, wrong_count
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import tagged
from eshkol_lang.tensors.abstract import ARRAYS
from eshkol_lang.tensors.op import Call, handled
from eshkol_lang.tensors.tagged import Tagged


class BoundOp(Procedure):
    """An op with its settings: a procedure of its `count` tensors.

    It goes through the handlers, and last to those whose tags are on its operands, so that a tape
    holds what the others made of it. One that `is_settled` has been through them, as have the ops
    of a piece of compiled code while it was traced.
    """

    def __init__(
        self, name: str, run: Callable[[list[Any]], Any], count: int, *, is_settled: bool = True
    ) -> None:
        self.name, self.run, self.count, self.is_settled = name, run, count, is_settled

    def settled(self) -> BoundOp:
        return self if self.is_settled else BoundOp(self.name, self.run, self.count)

    def __str__(self) -> str:
        return f"#<op {self.name}>"

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        if len(arguments) != self.count:
            raise wrong_count(self.name, self.count, self.count, len(arguments))
        if wrong := [each for each in arguments if not isinstance(each, Tensor | TracedList)]:
            raise EshkolError("wrong-type", f"{self.name} needs tensors, got {mention(wrong[0])}")
        return machine.give(boxed(self.on([each.array for each in arguments])), k)

    def on(self, arrays: Sequence[Any]) -> Any:
        arrays = [*map(tagged.resolved, arrays)]
        op, entry = self, None if self.is_settled else stack.nearest(TENSOR_OP, tagged.owners())
        if entry is None:
            owners = [x.owner for x in arrays if type(x) is Tagged]
            if not owners:
                return self.run(list(arrays))
            op, entry = self.settled(), max(owners, key=lambda each: each.depth)
        arguments = op, make_list([*map(boxed, arrays)])
        return _unboxed(machine.run(lambda k: performing.handle(entry, TENSOR_OP, arguments, k)))


def _unboxed(result: Any) -> Any:
    if isinstance(result, Tensor | TracedList):
        return result.array
    return [*map(_unboxed, result)] if isinstance(result, List) else result


def _intercept(call: Call) -> Any:
    arrays = [x for _, x in call.tensors()]
    blank = call.map_tensors(lambda *_: True)  # A tape keeps the op, and may drop the operands.
    op = BoundOp(
        call.op.name, lambda xs: handled(blank.with_tensors(xs)), len(arrays), is_settled=False
    )
    result = op.on(arrays)
    if not isinstance(result, (*ARRAYS, list)) and hasattr(call.result_type(), "shape"):
        message = f"a handler resumed {op.name} with {mention(result)}, which is no tensor"
        raise EshkolError("wrong-type", message)
    return result


TENSOR_OP = Operation(
    "tensor-op",
    "Ops",
    ["op", "operands"],
    Control("tensor-op", lambda k, op, operands: machine.apply(op, list(operands), k)),
    doc="""Every tensor op performs this. `op` is a procedure of the list of tensors `operands`.""",
    intercept=_intercept,
    is_in_rows=False,
)


def _closed(name: str, function: Callable[[list[Any]], Any], types: Sequence[Any]) -> Any:
    """Return `function` as an op, and the tagged arrays that are its last operands."""
    jaxpr, captured = tagged.closed_over(function, types)
    run = jaxpr_as_fun(jaxpr)
    return BoundOp(name, lambda xs: list(run(*xs)), len(jaxpr.in_avals)), captured


def as_op(name: str, compute: Callable[[], Any]) -> Any:
    """Return the arrays that JAX code gives, as the results of one op if it reads tagged ones."""
    if not tagged.owners():
        return compute()
    layouts = []

    def flat(_: list[Any]) -> list[Any]:
        leaves, layout = jax.tree.flatten(compute())
        layouts.append(layout)
        return [*map(jnp.asarray, leaves)]

    op, captured = _closed(name, flat, ())
    return jax.tree.unflatten(layouts[-1], op.on(captured))


class Repeated(BoundOp):
    """A compiled loop. It has the operands of its `turn`, whose results replace the first ones."""

    def __init__(self, turn: BoundOp, size: int, turns: int) -> None:
        def run(arrays: list[Any]) -> list[Any]:
            return _scan(lambda xs: turn.run([*xs, *arrays[size:]]), arrays[:size], turns)

        super().__init__("loop", run, turn.count)
        self.turn, self.turns = turn, turns


def _scan(step: Callable[[list[Any]], list[Any]], start: list[Any], turns: int) -> list[Any]:
    return jax.lax.scan(lambda state, _: (step(state), None), start, length=turns)[0]


def repeated(step: Callable[[list[Any]], list[Any]], start: list[Any], turns: int) -> list[Any]:
    """Return what `turns` calls of the JAX function `step` make of `start`."""
    if not tagged.owners():
        return _scan(step, start, turns)
    turn, captured = _closed("turn", step, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in start])
    return Repeated(turn, len(start), turns).on([*start, *captured])
