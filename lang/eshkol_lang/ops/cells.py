"""What the recurrent layers share: their shapes, their activations, and the walk through time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.ops import activations as known
from eshkol_lang.tensors import dtypes, failures, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.parameters import Array
from eshkol_lang.tensors.sizes import Shape, show_shape

Direction = Literal["forward", "reverse", "both"]
Activation = str | Sequence[str | float]
"""A name, or a list of a name and its numbers."""
Function = Callable[[Array], Array]
States = tuple[Array, ...]

# Each activation's count of numbers, and its function of `x` and those.
ACTIVATIONS: dict[str, tuple[int, Callable[..., Array]]] = {
    "sigmoid": (0, jax.nn.sigmoid),
    "tanh": (0, jnp.tanh),
    "relu": (0, known.relu.function),
    "softplus": (0, jax.nn.softplus),
    "softsign": (0, jax.nn.soft_sign),
    "elu": (1, known.elu.function),
    "leaky-relu": (1, known.leaky_relu.function),
    "thresholded-relu": (1, lambda x, least: jnp.where(x < least, 0, x)),
    "affine": (2, lambda x, slope, shift: slope * x + shift),
    "hard-sigmoid": (2, lambda x, slope, shift: jnp.clip(slope * x + shift, 0, 1)),
    "scaled-tanh": (2, lambda x, height, slope: height * jnp.tanh(slope * x)),
}


def parts(activation: Activation) -> tuple[Any, ...]:
    """Return an activation's name and then its numbers."""
    name, *numbers = [activation] if isinstance(activation, str) else activation or [""]
    rules.require(
        name in ACTIVATIONS, f"has no activation '{name}", f"it has {', '.join(ACTIVATIONS)}"
    )
    count = ACTIVATIONS[str(name)][0]
    fits = len(numbers) == count and all(isinstance(number, float) for number in numbers)
    rules.require(fits, f"needs {count} number{'s' * (count != 1)} with the activation '{name}")
    return name, *numbers


def require_shape(tensor: Abstract | None, shape: Shape, name: str) -> None:
    if tensor is not None:
        rules.require(tensor.ndim == len(shape), f"needs {show_shape(shape)} as its {name}")
        for axis, (size, wanted) in enumerate(zip(tensor.shape, shape, strict=True)):
            rules.unify(size, wanted, f"sizes on axis {axis} of its {name} and {show_shape(shape)}")


def layer_rule(gates: int, functions: int, states: int) -> Callable[..., list[TensorType]]:
    def rule(
        x: Abstract,
        recurrence: Abstract,
        direction: Direction,
        activations: Sequence[Activation],
        clip: float | None,
        **others: Any,
    ) -> list[TensorType]:
        rules.require(x.ndim == 3, "needs a tensor [time batch inputs]")
        rules.require(recurrence.ndim == 3, "needs a recurrence [directions gates*hidden hidden]")
        rules.require(clip is None or clip > 0, "needs a clip above 0")
        (time, batch, inputs), hidden = x.shape, recurrence.shape[2]
        ways = 2 if direction == "both" else 1
        counted = len([*map(parts, activations)]) in (functions, ways * functions)
        rules.require(counted, f"needs {functions} activations, or as many for each direction")
        require_shape(recurrence, (ways, gates * hidden, hidden), "recurrence")
        for name, shape in {
            "weight": (ways, gates * hidden, inputs),
            "bias": (ways, 2 * gates * hidden),
            "peepholes": (ways, 3 * hidden),
            "lengths": (batch,),
            "state": (ways, batch, hidden),
            "cell": (ways, batch, hidden),
        }.items():
            require_shape(others.get(name), shape, name)
        final = TensorType(x.dtype, (ways, batch, hidden))
        return [TensorType(x.dtype, (time, *final.shape)), *[final] * states]

    return rule


def checked_lengths(lengths: Array, most: int) -> Array:
    message = f"a length of {{}} is out of range for a sequence of {most}"
    failures.require((lengths >= 0) & (lengths <= most), lengths, "out-of-range", message)
    return lengths


def clipped(function: Function, limit: float | None) -> Function:
    return function if limit is None else lambda x: function(jnp.clip(x, -limit, limit))


def _function(activation: Activation) -> Function:
    name, *numbers = parts(activation)
    return lambda x: ACTIVATIONS[name][1](x, *numbers)


def run_layer(
    step: Callable[..., States],
    x: Array,
    weights: Sequence[Array | None],
    states: Sequence[Array | None],
    lengths: Array | None,
    direction: Direction,
    activations: Sequence[Sequence[Activation]],
) -> list[Array]:
    """Return the outputs and the final states, computed in float32 or better.

    `weights` are the weight, the recurrence, the bias and any more. `step` gets one direction's
    functions, its weights from the recurrence on, the projected input, and the states.
    """
    wide, (time, batch, _) = dtypes.accumulator(x.dtype), x.shape
    valid = None
    if lengths is not None:
        valid = (jnp.arange(time)[:, None] < checked_lengths(lengths, time))[..., None]
        x = jnp.where(valid, x, 0)  # Padding that is not finite would spoil the gradient.
    found = []
    for way in range(2 if direction == "both" else 1):
        weight, recurrence, bias, *more = (w if w is None else w[way].astype(wide) for w in weights)
        assert weight is not None
        assert recurrence is not None
        first, second = jnp.split(jnp.zeros(2 * len(weight), wide) if bias is None else bias, 2)
        zeros = jnp.zeros((batch, recurrence.shape[1]), wide)
        start = tuple(zeros if state is None else state[way].astype(wide) for state in states)
        functions = [*map(_function, activations[way % len(activations)])]
        one_way = partial(step, functions, recurrence.T, second, *more)
        projected = x.astype(wide) @ weight.T + first
        found.append(_walk(one_way, projected, start, valid, way == 1 or direction == "reverse"))
    outputs, *finals = zip(*found, strict=True)
    return [y.astype(x.dtype) for y in (jnp.stack(outputs, 1), *map(jnp.stack, finals))]


def _walk(
    step: Callable[..., States], inputs: Array, start: States, valid: Array | None, reverse: bool
) -> States:
    def turn(states: States, now: tuple[Array, Array | None]) -> tuple[States, Array]:
        projected, is_real = now
        new = step(projected, *states)
        if is_real is None:
            return new, new[0]
        kept = tuple(jnp.where(is_real, *pair) for pair in zip(new, states, strict=True))
        return kept, jnp.where(is_real, new[0], 0)

    finals, outputs = lax.scan(turn, start, (inputs, valid), reverse=reverse)
    has_steps = inputs.shape[0] > 0 if valid is None else valid.any(0)
    return outputs, *(jnp.where(has_steps, final, 0) for final in finals)
