"""Ops as values: their names and pullbacks, and the tags that `reverse-mode` puts on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from eshkol_lang import places
from eshkol_lang.data import List, Tensor, make_list
from eshkol_lang.effects import stack
from eshkol_lang.effects.tensor_ops import BoundOp, Repeated, as_op
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Closure, Library, Primitive
from eshkol_lang.library import random
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, tagged
from eshkol_lang.tensors.op import Op, current_handler, execute
from eshkol_lang.tensors.tagged import Tagged
from eshkol_lang.transforms import modes, trees
from eshkol_lang.transforms.checkpointing import after
from eshkol_lang.transforms.differentiation import one_float
from eshkol_lang.transforms.lifting import Watched, array_of, differentiate, is_real, like
from eshkol_lang.transforms.points import Function, Point, call_at, fitted, is_numeric, misfit

library = Library()


@library.define("op-name")
def _op_name(op: Procedure) -> str:
    """The name of an op, as a string: "matmul", or "+" for addition."""
    return op.name


@library.define("%name-of-op")
def _name_of_op(op: Procedure) -> str:
    is_built_in = not isinstance(op, Closure) or (op.code.span and op.code.span.source.library)
    if not (is_built_in and op.name in Op.names):
        message = f"custom-gradient needs an op, but {op.name or 'this procedure'} is none"
        raise EshkolError("wrong-type", message, hint="give a procedure a rule with custom-vjp")
    return op.name


@library.define("op-vjp")
def _op_vjp(op: Procedure, operands: List, g: Any, *, wanted: List | None = None) -> Any:
    """The gradient of each of `operands`, given `g`, that of the result of `op` on them.

    `#f` stands for zero, in `g` too. `wanted` lists for each operand whether to find its gradient.
    """
    if not isinstance(op, BoundOp | Primitive):
        hint = "for a procedure of your own, use vjp"
        raise EshkolError("wrong-type", f"op-vjp needs an op, but {op.name} is none", hint=hint)
    given = list(operands)
    wishes = [True] * len(given) if wanted is None else list(wanted)
    if len(wishes) != len(given):
        raise EshkolError("arity", f"op-vjp needs :wanted for {counted(len(given), 'operand')}")
    return _pullback(op, given, wishes, g, lambda result: result)


def _pullback(op: Procedure, given: list[Any], wishes: list[Any], g: Any, read: Function) -> Any:
    varying = [n for n, x in enumerate(given) if _is_inexact(x) and wishes[n] is not False]
    seeds = [array_of(x) for x in trees.leaves(g, is_numeric)]
    if not (varying and seeds):
        return make_list([False] * len(given))

    def run(arrays: list[Any]) -> list[Any]:
        moved = {n: like(given[n], array) for n, array in zip(varying, arrays, strict=True)}
        key = random.generator().array
        result = read(machine.call(op, *(moved.get(n, x) for n, x in enumerate(given))))
        if random.generator().array is not key:
            message = f"a handler draws random numbers for {op.name}, so it cannot be run again"
            raise EshkolError("not-differentiable", message, hint="put that handler inside")
        parts = trees.matched(result, is_numeric, g, lambda a, b: misfit("op-vjp", mention(a), b))
        pairs = zip(trees.leaves(result, is_numeric), parts, strict=True)
        used = [(array_of(y), part) for y, part in pairs if part is not False]
        for y, part in used:
            fitted("op-vjp", part, y)
        return [y for y, _ in used]

    reached: set[int] = set()

    def pull(f: Any, inputs: list[Any], cotangents: list[Any]) -> Any:
        outputs, back, aux = jax.vjp(lambda xs: f(_probed(xs, reached)), inputs, has_aux=True)
        if len(outputs) != len(cotangents):  # It failed, and the caller will raise that.
            return inputs, aux
        return back([x.astype(y.dtype) for x, y in zip(cotangents, outputs, strict=True)])[0], aux

    slopes = differentiate(pull, "reverse", run, [array_of(given[n]) for n in varying], seeds)
    found = {varying[n]: like(given[varying[n]], slopes[n]) for n in reached}
    return make_list([found.get(n, False) for n in range(len(given))])


def _is_inexact(x: Any) -> bool:
    return is_real(x) or (isinstance(x, Tensor) and dtypes.is_complex(x.array.dtype))


def _probed(arrays: list[Any], reached: set[int]) -> list[Any]:
    """Note which arrays get a gradient. Zeros for the rest would make NaN of an infinite slope."""

    def backward(_: None, slopes: Sequence[Any]) -> tuple[Any, ...]:
        reached.update(n for n, slope in enumerate(slopes) if type(slope) is not SymbolicZero)
        return tuple(slopes)

    probe = jax.custom_vjp(lambda *xs: xs)
    probe.defvjp(lambda *xs: (tuple(x.value for x in xs), None), backward, symbolic_zeros=True)
    return list(probe(*arrays))


def _own_entry() -> Any:
    """Return the handler whose clause is running."""
    mask = stack.top.get()
    assert isinstance(mask, stack.Mask)
    return mask.entry


def _is_tagged(x: Any, owner: Any) -> bool:
    return type(array := getattr(x, "array", None)) is Tagged and array.owner is owner


@library.define("%tag")
def _tag(x: Any, note: Any) -> Any:
    return Tensor(Tagged(x.array, _own_entry(), note))


@library.define("%tag-of")
def _tag_of(x: Any) -> Any:
    return _is_tagged(x, _own_entry()) and x.array.note


@library.define("%untag")
def _untag(x: Any) -> Any:
    return Tensor(x.array.array) if _is_tagged(x, _own_entry()) else x


@library.define("%can-tag?")
def _can_tag() -> bool:
    """Not within a part of compiled code, which becomes one op."""
    return _own_entry() in tagged.owners()


@library.define("%float-tensor?")
def _is_float_tensor(x: Any) -> bool:
    return isinstance(x, Tensor) and _is_inexact(x)


@library.define("%tagging")
def _tagging(thunk: Procedure) -> Any:
    """Call `thunk` with the nearest handler's tags in force. What it stores outside loses them."""
    owner, results = stack.top.get(), []

    def run(_: list[Any]) -> list[Any]:
        results.append(machine.call(thunk))
        return []

    watched = Watched(run)
    with modes.differentiating("reverse"), tagged.owned_by(*tagged.owners(), owner):
        _, (failure, _) = watched([])
    watched.finish(
        failure, [x.array.array if _is_tagged(x, owner) else x.array for x in watched.stored]
    )
    return results[0]


@library.define("%op-vjp")
def _pull_step(op: Procedure, operands: List, g: List, wanted: List) -> Any:
    """`g` lists the gradients of the op's results, however many there are."""
    return _pullback(
        op, [*operands], [*wanted], g, lambda y: make_list(trees.leaves(y, is_numeric))
    )


@library.define("%variables")
def _variables(point: Any) -> Any:
    return make_list([*map(Tensor, Point("reverse-mode", point).arrays())])


@library.define("%call-at")
def _call_at(f: Procedure, point: Any, variables: List) -> Any:
    """Return the result of `f` where `point` has `variables`, as a tensor, and if it was one."""
    moved = Point("reverse-mode", point).traced(x.array for x in variables)
    result = one_float("reverse-mode", call_at(f, moved))
    return make_list([Tensor(array_of(result)), isinstance(result, Tensor)])


@library.define("%slopes")
def _slopes(point: Any, slopes: List) -> Any:
    at = Point("reverse-mode", point)
    pairs = zip(slopes, at.arrays(), strict=True)
    return at.slopes_from(fitted("reverse-mode", slope, array) for slope, array in pairs)


@library.define("%settled")
def _settled(op: Procedure) -> Procedure:
    return op.settled() if isinstance(op, BoundOp) else op


@library.define("%repeated")
def _repeated(op: Procedure) -> Any:
    """Return the turn and the count of a compiled loop, and `#f` for any other op."""
    return isinstance(op, Repeated) and make_list([op.turn, op.turns])


@library.define("%after")
def _after(anchor: Tensor, x: Any) -> Any:
    """XLA would see that a replay repeats earlier work, and keep that work's results instead."""
    if type(x) is not Tensor or not places.is_staging() or current_handler() is not execute:
        return x
    return Tensor(as_op("after", lambda: after(jnp.asarray(anchor.array), jnp.asarray(x.array))))
