"""The gradient of a fixed point, by the implicit function theorem."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from eshkol_lang import places
from eshkol_lang.effects.tensor_ops import as_op
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library import elements
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import failures
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.transforms import modes, tape, trees
from eshkol_lang.transforms.lifting import array_of, is_real, like
from eshkol_lang.transforms.points import Point, fitted, is_numeric, misfit

library = Library()

Linear = Callable[[Any], Any]

_ROUNDINGS = 64


@library.define("%tolerance")
def _tolerance(start: Any) -> float:
    """Return the least relative change that the coarsest of the dtypes tells from rounding."""
    if not trees.leaves(start, is_real):
        message = f"fixpoint needs a start that holds floats, got {mention(start)}"
        raise EshkolError("wrong-type", message, hint="convert it with cast")
    epsilon = max(float(jnp.finfo(x.dtype).eps) for x in Point("fixpoint", start).arrays())
    return min(_ROUNDINGS * epsilon, epsilon**0.5 / 4)


@library.define("%fitted")
def _fitted(start: Any, found: Any) -> Any:
    """Return what a turn gave in the dtypes of `start`, whose shapes it must have."""
    leaves = trees.leaves(start, is_numeric)
    parts = trees.matched(start, is_numeric, found, lambda a, b: misfit("fixpoint", mention(a), b))
    pairs = zip(leaves, parts, strict=True)
    return trees.refill(
        start, is_numeric, (like(x, fitted("fixpoint", y, array_of(x))) for x, y in pairs)
    )


def _largest(x: Any) -> Any:
    return jnp.max(jnp.abs(x), initial=0)


def _series(step: Linear, first: Any, tolerance: float, limit: int) -> tuple[Any, Any]:
    """Return the sum of `first`, `step(first)` and so on, and whether its terms have died away."""

    def is_settled(state: Any) -> Any:
        return _largest(state[1]) <= tolerance * _largest(state[0])

    def add(state: Any) -> Any:
        term = step(state[1])
        return state[0] + term, term, state[2] + 1

    last = jax.lax.while_loop(lambda s: ~is_settled(s) & (s[2] < limit), add, (first, first, 0))
    return last[0], is_settled(last) & jnp.isfinite(_largest(last[0]))


def _inverse(slope: Linear, b: Any, tolerance: float, limit: int) -> Any:
    """Return the `x` that is `b + slope(x)`, in a form that JAX can transpose."""

    def solve(matvec: Linear, b: Any) -> Any:
        total, is_settled = _series(lambda x: x - matvec(x), b, tolerance, limit)
        return jnp.where(is_settled, total, jnp.nan)

    return jax.lax.custom_linear_solve(lambda x: x - slope(x), b, solve, solve)


def _as_jaxpr(procedure: Procedure, point: Point | None = None) -> tuple[Any, list[Any]]:
    """Return `procedure` as a function of what it closes over and its point, and that closure."""

    def traced(arrays: list[Any]) -> Any:
        given = [point.traced(arrays)] if point else []
        with places.tracing("solved by fixpoint", staged=True):
            found, failure = failures.collect(lambda: machine.call(procedure, *given))
            return [*map(jnp.asarray, Point("fixpoint", found).arrays())], failure

    starts = [*map(jnp.asarray, point.arrays())] if point else []
    closed, shapes = jax.make_jaxpr(traced, return_shape=True)(starts)

    def evaluate(captured: list[Any], arrays: list[Any]) -> Any:
        results = jax.core.eval_jaxpr(closed.jaxpr, captured, *arrays)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return evaluate, [*map(jnp.asarray, closed.consts)]


def _root(f: Procedure, solve: Procedure, point: Point, tolerance: float, limit: int) -> Any:
    with modes.differentiating("forward"):
        turn, captured = _as_jaxpr(f, point)
    with modes.suspended():
        search, constants = _as_jaxpr(solve)

    found, failure = search(jax.lax.stop_gradient(constants), [])
    # One vector, because JAX cannot transpose a solve if some of its parts have no tangent.
    solution, unravel = ravel_pytree(found)

    def flat_turn(captured: list[Any], z: Any) -> Any:
        return ravel_pytree(turn(captured, unravel(z))[0])[0]

    def slope_at(captured: list[Any], z: Any) -> Linear:
        return jax.linearize(lambda z: flat_turn(captured, z), z)[1]

    @jax.custom_jvp
    def root(captured: list[Any], z: Any) -> Any:
        return z

    @root.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        z = root(*primals)
        _, b = jax.jvp(lambda captured: flat_turn(captured, z), primals[:1], tangents[:1])
        return z, _inverse(slope_at(primals[0], z), b, tolerance, limit)

    # The backward pass cannot raise, so its series is tried now, on an arbitrary vector.
    probe = jnp.cos(jnp.arange(solution.size) ** 2.0).astype(solution.dtype)
    slope = slope_at(jax.lax.stop_gradient(captured), solution)
    return unravel(root(captured, solution)), failure, _series(slope, probe, tolerance, limit)[1]


@library.define("%implicit")
def _implicit(f: Procedure, solve: Procedure, start: Any, tolerance: Any, limit: int) -> Any:
    """Return what the thunk `solve` finds, differentiated as the `z` at which `(f z)` is `z`."""
    if places.is_tracing(tape.PURPOSE):
        raise places.stop("JAX is needed in")
    if current_handler() is not execute or not modes.current():
        return machine.call(solve)
    point, tolerance = Point("fixpoint", start), elements.plain(tolerance)
    found, failure, attracts = as_op(
        "fixpoint", lambda: _root(f, solve, point, tolerance / _ROUNDINGS, 2 * limit)
    )
    failures.report(failure)
    message = (
        "the gradient of this fixed point does not converge: it does not attract, or too slowly"
    )
    failures.require(attracts, jnp.zeros((), int), "not-differentiable", message)
    return point.moved_to(map(like, point.variables, found))
