"""Recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops import cells, recurrent
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.op import Op
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, writes

_DIRECTIONS = {"forward": "forward", "reverse": "reverse", "bidirectional": "both"}

# Each activation's name in Eshkol, and the defaults of its alpha and beta. None is no default.
_ACTIVATIONS: dict[str, tuple[Any, ...]] = {
    "Sigmoid": ("sigmoid",),
    "Tanh": ("tanh",),
    "Relu": ("relu",),
    "Softplus": ("softplus",),
    "Softsign": ("softsign",),
    "Elu": ("elu", 1.0),
    "LeakyRelu": ("leaky-relu", 0.01),
    "ThresholdedRelu": ("thresholded-relu", 1.0),
    "Affine": ("affine", None, None),
    "HardSigmoid": ("hard-sigmoid", 0.2, 0.5),
    "ScaledTanh": ("scaled-tanh", None, None),
}
_ANY_CASE = {name.lower(): row for name, row in _ACTIVATIONS.items()}
_ONNX_NAMES = {row[0]: name for name, row in _ACTIVATIONS.items()}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], exact: bool
) -> list[cells.Activation]:
    """Each function takes the next alpha, and the next beta, only if it has one."""
    supplies, found = (iter(alphas), iter(betas)), []
    for given in names:
        if given.lower() not in _ANY_CASE:
            raise Unsupported(f"the activation {given}")
        name, *defaults = _ANY_CASE[given.lower()]
        numbers = [next(supply, usual) for supply, usual in zip(supplies, defaults, strict=False)]
        rules.require(None not in numbers, f"needs an alpha and a beta for {given}")
        shown = [n if exact else dtypes.shortest(dtypes.F32.type(n)) for n in numbers]
        found.append((name, *shown) if shown else name)
    return found


def _is_zero(state: Abstract | None) -> bool:
    """Exporters spell out the state that a layer starts with anyway."""
    return state is None or (state.content is not None and not state.content.any())


def run_layer(
    layer: Op,
    x: Abstract,
    weight: Abstract,
    recurrence: Abstract,
    bias: Abstract | None,
    lengths: Abstract | None,
    states: dict[str, Abstract | None],
    *,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **options: Any,
) -> list[Abstract]:
    """Return the outputs of a node with ONNX's attributes. `options` are the op's own."""
    if direction not in _DIRECTIONS:
        raise Unsupported(f"direction = {direction}")
    rules.require(layout in (0, 1), "needs a layout of 0 or 1")
    if hidden_size is not None and recurrence.ndim:
        rules.unify(hidden_size, recurrence.shape[-1], "hidden sizes in its attribute and weights")
        # A free size becomes the number, which runtimes need in the export.
        recurrence = ops.reshape(recurrence, [*recurrence.shape[:-1], hidden_size])
    if activations:
        chosen = _activations(activations, activation_alpha, activation_beta, x.dtype == dtypes.F64)
        count = len(layer.parameters["activations"].default)
        ways = 2 if direction == "bidirectional" else 1
        rules.require(len(chosen) >= ways * count, f"needs {ways * count} activations")
        chosen = chosen[: ways * count]
        options["activations"] = chosen[:count] if chosen[:count] == chosen[count:] else chosen

    def swapped(tensor: Any) -> Any:
        return ops.transpose(tensor, 0, 1) if layout and tensor else tensor

    options |= {name: swapped(state) for name, state in states.items() if not _is_zero(state)}
    options |= {"direction": _DIRECTIONS[direction], "lengths": lengths, "clip": clip}
    y, *finals = layer(swapped(x), weight, recurrence, bias, **options)
    return [ops.permute(y, (2, 0, 1, 3)) if layout else y, *map(swapped, finals)]


def _row(op_type: str, layer: Op, switch: str | None = None, option: str | None = None) -> None:
    """The attribute `switch` is the one that only this operator has, and the op's `option`."""

    @reads(op_type, weights=(1, 2, 3, 7))
    def read(
        x: Abstract,
        weight: Abstract,
        recurrence: Abstract,
        bias: Abstract | None = None,
        lengths: Abstract | None = None,
        state: Abstract | None = None,
        cell: Abstract | None = None,
        peepholes: Abstract | None = None,
        *,
        direction: str,
        hidden_size: int | None = None,
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        input_forget: int = 0,
        linear_before_reset: int = 0,
    ) -> list[Abstract]:
        own: dict[str, Any] = {option: bool(input_forget or linear_before_reset)} if option else {}
        return run_layer(
            layer,
            x,
            weight,
            recurrence,
            bias,
            lengths,
            {"state": state, **({"cell": cell} if cell else {})},
            direction=direction,
            hidden_size=hidden_size,
            layout=layout,
            clip=clip,
            activations=activations,
            activation_alpha=activation_alpha,
            activation_beta=activation_beta,
            **own | ({"peepholes": peepholes} if peepholes else {}),
        )

    @writes(layer)
    def write(out: Emitter, **given: Any) -> Any:
        hidden, lengths = given["recurrence"].shape[2], given["lengths"]
        attributes = _written_activations(layer, given["activations"], given["direction"])
        attributes |= {} if isinstance(hidden, sizes.Size) else {"hidden_size": hidden}
        attributes |= {} if given["clip"] is None else {"clip": given["clip"]}
        attributes |= {switch: int(given[option])} if switch and option else {}
        return out.node(
            op_type,
            *(given[name] for name in ("x", "weight", "recurrence", "bias")),
            lengths and ops.cast(lengths, dtypes.BY_NAME["i32"]),
            *(given.get(name) for name in ("state", "cell", "peepholes")),
            outputs=3 if "cell" in given else 2,
            direction="bidirectional" if given["direction"] == "both" else given["direction"],
            **attributes,
        )


def _written_activations(
    layer: Op, activations: Sequence[cells.Activation], direction: str
) -> dict[str, Any]:
    usual = layer.parameters["activations"].default
    if activations == usual:
        return {}
    repeats = 2 if direction == "both" and len(activations) == len(usual) else 1
    rows = [cells.parts(activation) for activation in activations] * repeats
    lists = {
        "activations": [_ONNX_NAMES[row[0]] for row in rows],
        "activation_alpha": [row[1] for row in rows if row[1:]],
        "activation_beta": [row[2] for row in rows if row[2:]],
    }
    return {name: values for name, values in lists.items() if values}


_row("RNN", recurrent.rnn)
_row("GRU", recurrent.gru, "linear_before_reset", "reset_after")
_row("LSTM", recurrent.lstm, "input_forget", "coupled")


@reads("ReverseSequence")
def _read_reverse(x: Abstract, lengths: Abstract, *, batch_axis: int, time_axis: int) -> Abstract:
    rules.require({batch_axis, time_axis} == {0, 1}, "needs its batch and time on axes 0 and 1")
    return recurrent.reverse_sequences(x, lengths, batch_first=batch_axis == 0)


@writes(recurrent.reverse_sequences)
def _write_reverse(out: Emitter, x: Abstract, lengths: Abstract, batch_first: bool) -> Any:
    axes = {"batch_axis": int(not batch_first), "time_axis": int(batch_first)}
    return out.node("ReverseSequence", x, ops.cast(lengths, dtypes.I64), **axes)
