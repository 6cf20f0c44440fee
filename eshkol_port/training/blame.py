"""The op at which a loss, or its gradient, stops being finite."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError, Span, site
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import Call, execute, observing


class Culprit(NamedTuple):
    description: str
    span: Span | None


class _Step(NamedTuple):
    call: Call
    results: list[Any]
    span: Span | None


def culprit_in(compute: Callable[[], Any], weights: list[Any]) -> Culprit | None:
    """Run `compute` op by op. Only what reaches the loss counts: a mask's infinity does not."""
    steps: list[_Step] = []

    def note(call: Call, result: Any) -> None:
        arrays = [*(x for _, x in call.tensors()), *jax.tree.leaves(result)]
        if all(map(is_constant, arrays)):
            steps.append(_Step(call, jax.tree.leaves(result), site.span))

    with suppress(EshkolError):
        with observing(note):
            loss = compute()
        return _backward(steps, loss, weights) if _is_finite(loss) else _forward(steps, loss)
    return None


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and dtypes.is_float(x.dtype)


def _is_finite(x: Any) -> bool:
    return not _is_float(x) or bool(jnp.isfinite(x).all())


def _worst(x: Any) -> str:
    return "NaN" if jnp.isnan(x).any() else "an infinity"


def _forward(steps: list[_Step], loss: Any) -> Culprit | None:
    origins: dict[int, Culprit] = {}
    for call, results, span in steps:
        earlier = (origins[id(x)] for _, x in call.tensors() if id(x) in origins)
        origin = next(earlier, None)
        for x in results:
            if not _is_finite(x):
                origins[id(x)] = origin or Culprit(f"{call.op.name} gave {_worst(x)}", span)
    return origins.get(id(loss))


def _backward(steps: list[_Step], loss: Any, weights: list[Any]) -> Culprit | None:
    varying, slopes = set(map(id, weights)), {id(loss): jnp.ones_like(loss)}
    for call, results, _ in steps:
        if any(id(x) in varying for _, x in call.tensors()):
            varying.update(id(x) for x in results if _is_float(x))
    for call, results, span in reversed(steps):
        operands = [x for _, x in call.tensors()]
        moving = [n for n, x in enumerate(operands) if id(x) in varying]
        reached = [n for n, x in enumerate(results) if id(x) in slopes]
        if not (moving and reached):
            continue

        def run(arrays: list[Any], at: Any = (call, operands, moving, reached)) -> list[Any]:
            call, operands, moving, reached = at
            moved = dict(zip(moving, arrays, strict=True))
            found = execute(call.with_tensors([moved.get(n, x) for n, x in enumerate(operands)]))
            return [jax.tree.leaves(found)[n] for n in reached]

        pull = jax.vjp(run, [jnp.asarray(operands[n]) for n in moving])[1]
        (found,) = pull([slopes.pop(id(results[n])) for n in reached])
        for n, slope in zip(moving, found, strict=True):
            if not np.isfinite(slope).all():
                return Culprit(f"the gradient of {call.op.name} gave {_worst(slope)}", span)
            slopes[id(operands[n])] = slopes.get(id(operands[n]), 0) + slope
    return None
