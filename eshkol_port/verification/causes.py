"""The usual mistakes in a port. Each is a change to one call, which either cures it or does not."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, execute
from eshkol_port.verification.pool import gap
from eshkol_port.verification.trace import Step
from eshkol_port.verification.weights import Pairing

Changes = Iterator[tuple[str, Call]]

SCALE = "a scale"

_EPSILONS = 0, 1e-12, 1e-9, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2
_ACTIVATIONS = {
    **{op.name: (op, {}) for op in (ops.relu, ops.silu, ops.tanh, ops.sigmoid, ops.elu)},
    **{op.name: (op, {}) for op in (ops.leaky_relu, ops.softplus, ops.mish, ops.hard_swish)},
    "the exact gelu": (ops.gelu, {}),
    "gelu :approximate #t": (ops.gelu, {"approximate": True}),
}
_KINDRED = (
    (ops.max_pool, ops.avg_pool),
    (ops.argmax, ops.argmin),
    (ops.sum_, ops.mean, ops.reduce_max, ops.reduce_min),
    (ops.softmax, ops.log_softmax),
    (ops.add, ops.subtract, ops.multiply, ops.divide),
)
_SAME = 1e-3


def wrong_weight(step: Step, pairing: Pairing) -> str | None:
    for each in step.operands:
        if each.key and not each.key.is_input and pairing.is_transposed(each.name):
            return f"a transposed weight: {each.name} has other axes than it was imported with"
        if each.key and not each.key.is_input and (pair := pairing.differing().get(each.name)):
            return f"the weight {each.name} is {pair.error:.2%} off the reference's {pair.name}"
    return None


def with_their_weights(step: Step, pairing: Pairing) -> list[np.ndarray]:
    assert step.call
    weights = (x for x in step.operands if x.key and not x.key.is_input)
    theirs = {id(x.array): y for x in weights if (y := pairing.fitted(x.name)) is not None}
    return _computed(step.call.map_tensors(lambda _, x: theirs.get(id(x), x))) if theirs else []


def scales(step: Step) -> bool:
    call = step.call
    is_product = call and call.op in (ops.multiply, ops.divide)
    return bool(call and is_product and any(x.size == 1 for _, x in call.tensors()))


def can_be_faint(step: Step) -> bool:
    return bool(step.call and ("eps" in step.call.arguments or step.call.op is ops.gelu))


def repairs(step: Step, theirs: np.ndarray | None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each cause, with the value that `step` would have without it."""
    assert step.call
    for make in (_transposed, _swapped, _epsilon, _activation, _axis, _other_op):
        for cause, call in make(step.call):
            yield from ((cause, value) for value in _computed(call))
    if theirs is not None and (factor := _factor(step.value, theirs)):
        yield f"{SCALE}: the value is {factor:.6g} times the reference's", step.value / factor


def with_operand(step: Step, operand: Step, other: np.ndarray) -> list[np.ndarray]:
    """Return the value, if any, that `step` would have with `other` in place of an operand."""
    assert step.call
    given = other.astype(operand.array.dtype)
    return _computed(step.call.map_tensors(lambda _, x: given if x is operand.array else x))


def omission(ours: np.ndarray, theirs: np.ndarray, earlier: Sequence[Step]) -> str | None:
    """Return what the reference does to `ours` that gives `theirs`, if that can be told."""
    extra = theirs.astype(float).ravel() - ours.astype(float).ravel()
    for step in reversed([each for each in earlier if each.array.size == extra.size]):
        if gap(step.value.ravel(), extra) < _SAME:
            return "a dropped residual"
    factor = _factor(ours, theirs)
    is_scaled = factor and gap(ours.ravel() / factor, theirs.ravel()) < _SAME
    return f"{SCALE} of {1 / factor:.6g} is missing" if factor and is_scaled else None


def _computed(call: Call) -> list[np.ndarray]:
    with suppress(EshkolError):
        if not isinstance(result := execute(call), list):
            return [np.asarray(result)]
    return []


def _with(call: Call, **changes: Any) -> Call:
    return Call(call.op, call.arguments | changes)


def _floats(call: Call) -> dict[str, Any]:
    named = {parameter.name: call[parameter.name] for parameter, _ in call.tensors()}
    return {n: x for n, x in named.items() if not isinstance(x, tuple) and dtypes.is_float(x.dtype)}


def _transposed(call: Call) -> Changes:
    for name, x in _floats(call).items():
        if x.ndim >= 2 and x.shape[-1] == x.shape[-2] > 1:
            yield (
                f"a transposed {name if len(name) > 1 else 'operand'}",
                _with(call, **{name: x.swapaxes(-1, -2)}),
            )


def _swapped(call: Call) -> Changes:
    floats = list(_floats(call).items())[-2:]
    if floats[1:]:
        (first, a), (second, b) = floats
        yield "swapped operands", _with(call, **{first: b, second: a})


def _epsilon(call: Call) -> Changes:
    for eps in _EPSILONS if "eps" in call.arguments else ():
        # Below float32's reach they all give the same, and the first that cures is named.
        yield (
            f"epsilon: it is {call['eps']:g}, and {eps:g} fits the reference",
            _with(call, eps=eps),
        )


def _activation(call: Call) -> Changes:
    if any(call.op is op for op, _ in _ACTIVATIONS.values()) and _floats(call):
        for name, (op, options) in _ACTIVATIONS.items():
            kind = "the GELU variant" if op is call.op is ops.gelu else "the activation"
            yield f"{kind}: the reference has {name}", op.bind(call["x"], **options)


def _axis(call: Call) -> Changes:
    if call.arguments.get("axis") is not None:
        rank = next(x.ndim for _, x in call.tensors())
        for axis in range(rank):
            given = (axis,) if isinstance(call["axis"], tuple) else axis
            yield f"the axis: the reference takes {axis} ({axis - rank})", _with(call, axis=given)


def _other_op(call: Call) -> Changes:
    for op in next((kind for kind in _KINDRED if call.op in kind), ()):
        shared = {name: x for name, x in call.arguments.items() if name in op.parameters}
        with suppress(EshkolError):
            yield f"the op: the reference has {op.name}", op.bind(**shared)


def _factor(ours: np.ndarray, theirs: np.ndarray) -> float | None:
    a, b = (x.astype(float).ravel() for x in (ours, theirs))
    with np.errstate(all="ignore"):
        ratios = (a / b)[np.isfinite(a / b) & (a != b)]
    return float(np.median(ratios)) if ratios.size and dtypes.is_float(ours.dtype) else None
