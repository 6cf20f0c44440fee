"""Recurrent layers: the module `eshkol/recurrent`."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp

from eshkol_lang.ops import cells
from eshkol_lang.ops.cells import Activation, Direction, Function, States, clipped
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract, TensorType, type_of
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Index

_MODULE = "eshkol/recurrent"
_FIELDS = {"weight": "weight", "recurrence": "recurrence", "bias": "bias"}


def _by_direction(activations: Sequence[Activation], count: int) -> list[Sequence[Activation]]:
    return [activations[i : i + count] for i in range(0, len(activations), count)]


@op("rnn", rule=cells.layer_rule(gates=1, functions=1, states=1), fields=_FIELDS, module=_MODULE)
def rnn(
    x: Array,
    weight: Array,
    recurrence: Array,
    bias: Array | None = None,
    /,
    *,
    direction: Direction = "forward",
    lengths: Index | None = None,
    state: Array | None = None,
    activations: Sequence[Activation] = ("tanh",),
    clip: float | None = None,
) -> list[Array]:
    """A plain recurrent layer over `x`, `[time batch inputs]`: a list of outputs and final state.

    The outputs are `[time directions batch hidden]`. States are `[directions batch hidden]`, and
    start at 0 unless given. `weight` is `[directions hidden inputs]` and `recurrence` is
    `[directions hidden hidden]`. Each row of `bias` holds the bias of one and then of the other.

    Past an example's entry in `lengths` its outputs are 0, and the reverse direction starts there.
    An example of length 0 has a final state of 0. `clip` bounds what the activation is given.

    An activation is `'sigmoid`, `'tanh`, `'relu`, `'softplus`, `'softsign`, `['elu alpha]`,
    `['leaky-relu slope]`, `['thresholded-relu least]`, `['affine slope shift]`,
    `['hard-sigmoid slope shift]` or `['scaled-tanh height slope]`. The reverse direction may list
    its own after the forward one's.
    """

    def step(
        functions: list[Function], matrix: Array, shift: Array, now: Array, h: Array
    ) -> States:
        return (clipped(functions[0], clip)(now + h @ matrix + shift),)

    weights, chosen = [weight, recurrence, bias], _by_direction(activations, 1)
    return cells.run_layer(step, x, weights, [state], lengths, direction, chosen)


@op("gru", rule=cells.layer_rule(gates=3, functions=2, states=1), fields=_FIELDS, module=_MODULE)
def gru(
    x: Array,
    weight: Array,
    recurrence: Array,
    bias: Array | None = None,
    /,
    *,
    direction: Direction = "forward",
    lengths: Index | None = None,
    state: Array | None = None,
    reset_after: bool = True,
    activations: Sequence[Activation] = ("sigmoid", "tanh"),
    clip: float | None = None,
) -> list[Array]:
    """A layer of gated recurrent units, which takes and gives what `rnn` does.

    The weights stack the update gate, the reset gate and the candidate, in that order. The reset
    gate scales the state after its product with `recurrence`, or before unless `reset-after`.
    The `activations` are those of the gates and of the candidate.
    """

    def step(
        functions: list[Function], matrix: Array, shift: Array, now: Array, h: Array
    ) -> States:
        gate, squash = (clipped(function, clip) for function in functions)
        cut = 2 * h.shape[1]
        update, reset = jnp.split(gate(now[:, :cut] + h @ matrix[:, :cut] + shift[:cut]), 2, 1)
        recalled = (h if reset_after else reset * h) @ matrix[:, cut:] + shift[cut:]
        candidate = squash(now[:, cut:] + (reset * recalled if reset_after else recalled))
        return ((1 - update) * candidate + update * h,)

    weights, chosen = [weight, recurrence, bias], _by_direction(activations, 2)
    return cells.run_layer(step, x, weights, [state], lengths, direction, chosen)


@op(
    "lstm",
    rule=cells.layer_rule(gates=4, functions=3, states=2),
    fields={**_FIELDS, "peepholes": "peepholes"},
    module=_MODULE,
)
def lstm(
    x: Array,
    weight: Array,
    recurrence: Array,
    bias: Array | None = None,
    /,
    *,
    peepholes: Array | None = None,
    direction: Direction = "forward",
    lengths: Index | None = None,
    state: Array | None = None,
    cell: Array | None = None,
    coupled: bool = False,
    activations: Sequence[Activation] = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
) -> list[Array]:
    """A long short-term memory layer, which is like `rnn` and gives the final `cell` as well.

    The weights stack the input, output and forget gates and the candidate, in that order.
    `peepholes`, `[directions 3*hidden]`, let the three gates see the cell. If `coupled`, the forget
    gate is 1 minus the input gate. The `activations` are those of the gates, of the candidate, and
    of the cell on its way out, which `clip` leaves alone.
    """

    def step(
        functions: list[Function],
        matrix: Array,
        shift: Array,
        peeps: Array | None,
        now: Array,
        h: Array,
        c: Array,
    ) -> States:
        *gates, candidate = jnp.split(now + h @ matrix + shift, 4, 1)

        def gate(which: int, seen: Array) -> Array:
            peeped = 0 if peeps is None else jnp.split(peeps, 3)[which] * seen
            return clipped(functions[0], clip)(gates[which] + peeped)

        admitted = gate(0, c)
        kept = 1 - admitted if coupled else gate(2, c)
        c = kept * c + admitted * clipped(functions[1], clip)(candidate)
        return gate(1, c) * functions[2](c), c

    weights, chosen = [weight, recurrence, bias, peepholes], _by_direction(activations, 3)
    return cells.run_layer(step, x, weights, [state, cell], lengths, direction, chosen)


def _reversed(x: Abstract, lengths: Abstract, batch_first: bool) -> TensorType:
    rules.require(x.ndim >= 2, "needs a tensor with axes for time and the batch")
    cells.require_shape(lengths, (x.shape[0 if batch_first else 1],), "lengths")
    return type_of(x)


@op("reverse-sequences", rule=_reversed, domain="anything", module=_MODULE)
def reverse_sequences(x: Array, lengths: Index, /, *, batch_first: bool = False) -> Array:
    """`x`, `[time batch …]`, with the first `lengths` steps of each example in reverse order."""
    x = jnp.swapaxes(x, 0, 1) if batch_first else x
    steps, ends = jnp.arange(len(x))[:, None], cells.checked_lengths(lengths, len(x)).astype(int)
    y = x[jnp.where(steps < ends, ends - 1 - steps, steps), jnp.arange(x.shape[1])]
    return jnp.swapaxes(y, 0, 1) if batch_first else y
