"""SGD and Adam. Each serves every manifold, and on flat weights is the usual one.

`manifolds` says where the parameters lie: None for flat space, one manifold for all, dicts and
lists that follow the parameters and may leave some out, or a function from the parameters to those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import concrete
from eshkol_port.manifolds import stored_as

Rate = float | Array | Callable[[Array], Any]

_RANGES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(
        ("learning rate", "weight decay"),
        ("0 or more, and finite", lambda x: (x >= 0) & (x < jnp.inf)),
    ),
    **dict.fromkeys(("eps", "clip"), ("more than 0", lambda x: x > 0)),
    **dict.fromkeys(
        ("beta1", "beta2", "momentum"), ("from 0 to just below 1", lambda x: (x >= 0) & (x < 1))
    ),
}


def require_in_range(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        wanted, holds = _RANGES[name]
        message = f"an optimizer's {name} must be {wanted}"
        if isinstance(value, jax.core.Tracer):
            failures.require(holds(value), jnp.zeros((), int), "out-of-range", message)
        elif (known := concrete(value)) is not None and not holds(known).all():
            raise EshkolError("out-of-range", f"{message}, got {known}")


class State(NamedTuple):
    """`moments` holds a tuple for each parameter. Its first is a tangent there."""

    steps: Array
    moments: list[tuple[Array, ...]]


class _Flat:
    """All that the rules ask of a manifold, for a weight that has none."""

    def riemannian_gradient(self, x: Array, gradient: Array) -> Array:
        return gradient

    faithful_gradient = riemannian_gradient

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        return u * v

    def squared_speed(self, x: Array, v: Array) -> Array:
        return v * v


_FLAT = _Flat()


def _spaces(manifolds: Any, params: Any) -> list[Any]:
    """Return the manifold of each leaf of `params`."""
    manifolds = manifolds(params) if callable(manifolds) else manifolds
    if isinstance(manifolds, Mapping):
        if unknown := manifolds.keys() - (params.keys() if isinstance(params, Mapping) else ()):
            raise EshkolError(
                "weights", f"there is a manifold, but no parameter, for {listing(unknown)}"
            )
        pairs = [(manifolds.get(key), params[key]) for key in sorted(params)]
    elif isinstance(manifolds, list | tuple):
        if not isinstance(params, list | tuple) or len(params) != len(manifolds):
            raise EshkolError("weights", "a list of manifolds needs as long a list of parameters")
        pairs = list(zip(manifolds, params, strict=True))
    else:
        return [_FLAT if manifolds is None else manifolds] * len(jax.tree.leaves(params))
    return [space for part, inner in pairs for space in _spaces(part, inner)]


def _wide(x: Array) -> Array:
    return jnp.asarray(x, dtypes.accumulator(jnp.result_type(x)))


def _rule(
    learning_rate: Rate,
    manifolds: Any,
    weight_decay: Any,
    moment_count: int,
    direct: Callable[..., tuple[Array, tuple[Array, ...]]],
    transports: bool = True,
) -> optax.GradientTransformation:
    """`direct(space, x, gradient, count, *moments)` gives the direction, and the new moments."""
    require_in_range({"weight decay": weight_decay})
    if not callable(learning_rate):
        require_in_range({"learning rate": learning_rate})

    def init(params: Any) -> State:
        zeros = [jnp.zeros_like(_wide(x)) for x in jax.tree.leaves(params)]
        return State(
            jnp.zeros((), "int32"), [tuple(x.copy() for _ in range(moment_count)) for x in zeros]
        )

    def update(gradients: Any, state: State, params: Any = None) -> tuple[Any, State]:
        if params is None:
            raise EshkolError("usage", "this optimizer's update needs the parameters")
        rate = learning_rate(state.steps) if callable(learning_rate) else learning_rate
        leaves, layout = jax.tree.flatten(params)
        points, slopes = [*map(_wide, leaves)], map(_wide, jax.tree.leaves(gradients))
        types, steps, moments = [*map(jnp.result_type, leaves)], [], []

        def flat(x: Array, slope: Array, old: Any) -> tuple[Array, Any]:
            direction, new = direct(_FLAT, x, slope, state.steps + 1, *old)
            decay = jnp.asarray(weight_decay, x.dtype)
            return -jnp.asarray(rate, x.dtype) * (direction + decay * x), new

        # Under `jit`, weights of one shape then share one trace.
        flat_step = flat if concrete(state.steps) is not None else jax.jit(flat)
        for space, x, dtype, slope, old in zip(
            _spaces(manifolds, params), points, types, slopes, state.moments, strict=True
        ):
            if space is _FLAT:
                step, new = flat_step(x, slope, old)
            else:
                direction, (carried, *others) = direct(space, x, slope, state.steps + 1, *old)
                with stored_as(dtype):
                    y, moved = space.advance(x, -jnp.asarray(rate, x.dtype) * direction, carried)
                step, new = y - x, (moved if transports else carried, *others)
            steps.append(step)
            moments.append(new)
        if callable(manifolds):  # A learned curvature has moved, and its manifold with it.
            reached = [x + step for x, step in zip(points, steps, strict=True)]
            stored = [y.astype(dtype) for y, dtype in zip(reached, types, strict=True)]
            for n, space in enumerate(_spaces(manifolds, jax.tree.unflatten(layout, stored))):
                if space is not _FLAT:
                    with stored_as(types[n]):
                        steps[n] = space.project(reached[n]) - points[n]
        return jax.tree.unflatten(layout, steps), State(state.steps + 1, moments)

    return optax.GradientTransformation(init, update)


def sgd(
    learning_rate: Rate, manifolds: Any = None, *, momentum: Any = 0.0, weight_decay: Any = 0.0
) -> optax.GradientTransformation:
    """Return gradient descent along geodesics. `weight_decay` shrinks only flat weights."""
    require_in_range({"momentum": momentum})

    def direct(space: Any, x: Array, slope: Array, _: Array, velocity: Array) -> Any:
        velocity = jnp.asarray(momentum, x.dtype) * velocity + space.riemannian_gradient(x, slope)
        return velocity, (velocity,)

    return _rule(learning_rate, manifolds, weight_decay, 1, direct)


def adam(
    learning_rate: Rate,
    manifolds: Any = None,
    *,
    b1: Any = 0.9,
    b2: Any = 0.999,
    eps: Any = 1e-8,
    weight_decay: Any = 0.0,
    faithful: bool = False,
) -> optax.GradientTransformation:
    """Return Adam, which with a `weight_decay` for the flat weights is AdamW.

    On a manifold, each point has one second moment, and the first is transported. The `faithful`
    form is qLLM's: its own gradient, a second moment for each coordinate, and no transport.
    """
    require_in_range({"beta1": b1, "beta2": b2, "eps": eps})

    def direct(space: Any, x: Array, slope: Array, count: Array, mean: Array, square: Array) -> Any:
        if faithful and not hasattr(space, "faithful_gradient"):
            message = f"qLLM's Adam is not defined on the manifold {type(space).__name__}"
            raise EshkolError("usage", message, hint="use riemannian-adam")
        slope = (space.faithful_gradient if faithful else space.riemannian_gradient)(x, slope)
        speed = slope * slope if faithful else space.squared_speed(x, slope)
        mean, mean_share = _averaged(mean, slope, b1, count)
        square, square_share = _averaged(square, speed, b2, count)
        spread = jnp.sqrt(square / square_share) + jnp.asarray(eps, x.dtype)
        return mean / mean_share / spread, (mean, square)

    return _rule(learning_rate, manifolds, weight_decay, 2, direct, transports=not faithful)


def _averaged(average: Array, sample: Array, decay: Any, count: Array) -> tuple[Array, Array]:
    """Return the moving average, and the share of it that is not its start at 0."""
    kept, taken, share = (
        jnp.asarray(x, average.dtype) for x in (decay, 1 - decay, 1 - decay**count)
    )
    return kept * average + taken * sample, share


def _unit(slopes: list[Array]) -> Array:
    """Return what to divide by so that no square overflows. Its inverse is still a normal float."""
    largest = jnp.max(jnp.array([1.0, *(jnp.max(jnp.abs(x), initial=0) for x in slopes)]))
    return jax.lax.stop_gradient(jnp.minimum(largest, jnp.finfo(largest.dtype).max ** 0.75))


def clip_by_global_norm(limit: Any, manifolds: Any = None) -> optax.GradientTransformation:
    """Return what scales a gradient down to the length `limit`, as its manifolds measure it."""
    require_in_range({"clip": limit})

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        points = gradients if params is None and manifolds is None else params
        if points is None:
            raise EshkolError("usage", "clipping on a manifold needs the parameters")
        xs, slopes = ([*map(_wide, jax.tree.leaves(tree))] for tree in (points, gradients))
        unit, squares = _unit(slopes), []
        for space, x, slope in zip(_spaces(manifolds, points), xs, slopes, strict=True):
            tangent = space.riemannian_gradient(x, slope / unit)
            squares.append(jnp.sum(space.inner(x, tangent, tangent)))
        length = jnp.sqrt(sum(squares))
        is_short = length * unit <= limit
        factor = limit / jnp.where(is_short, 1, length)

        def clipped(slope: Array) -> Array:
            return jnp.where(is_short, slope, slope / unit * factor).astype(slope.dtype)

        return jax.tree.map(clipped, gradients), state

    return optax.GradientTransformation(lambda _: optax.EmptyState(), update)
