"""The contracts of optimizers and losses."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port.protocols import Optimizer, OptimizerSettings
from eshkol_port.testing.contracts import (
    are_close,
    contract,
    require,
    require_right_gradient,
)
from eshkol_port.training.objective import one_float

__tracebackhide__ = True

_START = {
    "layer.w": np.array([[0.6, 0, 0.8], [0, -1, 0]], "float32"),
    "layer.b": np.array([1, 2], "float32"),
}


class _Sphere:
    def project(self, x: Any) -> Any:
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    def contains(self, x: Any) -> Any:
        return abs(jnp.linalg.norm(x, axis=-1) - 1) < 1e-4

    def is_saturated(self, x: Any) -> Any:
        return jnp.zeros(x.shape[:-1], bool)

    def riemannian_gradient(self, x: Any, gradient: Any) -> Any:
        return gradient - x * self.inner(x, x, gradient)[..., None]

    def inner(self, x: Any, u: Any, v: Any) -> Any:
        return jnp.sum(u * v, -1)

    def squared_speed(self, x: Any, v: Any) -> Any:
        return jnp.broadcast_to(self.inner(x, v, v)[..., None], v.shape)

    def advance(self, x: Any, v: Any, carried: Any) -> tuple[Any, Any]:
        return (y := self.project(x + v)), self.riemannian_gradient(y, carried)


_CURVED = {"layer.w": _Sphere()}
_CHANGES: dict[str, Any] = {
    "schedule": "cosine",
    "warmup": 5,
    "momentum": 0.5,
    "weight_decay": 0.5,
    "clip_norm": 1e-9,
}


def check_optimizer(name: str, *, learning_rate: float = 0.05, steps: int = 100) -> None:
    """Check that it descends a bowl, and that it follows each setting or else refuses it."""
    with contract("optimizer", name) as entry:
        make, plain = entry.load(), OptimizerSettings(learning_rate, steps)
        reached = _descend(make, plain)
        before, after = _bowl(_START), _bowl(reached)
        require(
            after < before / 10, f"does not descend: the loss went from {before:g} to {after:g}"
        )
        by_default = _descend(make, replace(plain, learning_rate=None))
        require(_bowl(by_default) < before, "does not descend at its own default rate")
        # At a small rate no run settles, so a setting shows in where each has got to.
        slow = replace(plain, learning_rate=learning_rate / steps)
        reached = _descend(make, slow)
        changes: dict[str, Any] = {**_CHANGES, "learning_rate": 2 * learning_rate / steps}
        for setting, value in changes.items():
            if found := _unless_refused(make, replace(slow, **{setting: value})):
                is_ignored = are_close(found, reached, 0)
                require(not is_ignored, f"ignores {setting}: follow it, or use refuse_all_but")
        if found := _unless_refused(make, replace(plain, manifolds=lambda _: _CURVED)):
            stays = np.all(_Sphere().contains(found["layer.w"]))
            require(stays, "takes weights off their manifolds: follow them, or use refuse_all_but")


def _unless_refused(make: Optimizer, settings: OptimizerSettings) -> dict[str, Any] | None:
    try:
        return _descend(make, settings)
    except EshkolError:
        return None


def _bowl(params: dict[str, Any]) -> Any:
    return sum(jnp.sum((x - 0.3) ** 2) for x in params.values())


def _descend(make: Optimizer, settings: OptimizerSettings) -> dict[str, Any]:
    rule = make(settings)

    def step(_: Any, carried: Any) -> Any:
        params, state = carried
        updates, state = rule.update(jax.grad(_bowl)(params), state, params)
        shapes = [jax.tree.map(jnp.shape, each) for each in (updates, params)]
        require(shapes[0] == shapes[1], "must give each weight an update of its shape")
        return {path: x + updates[path].astype(x.dtype) for path, x in params.items()}, state

    params = jax.tree.map(jnp.asarray, _START)
    compiled, carried = jax.jit(step), (params, rule.init(params))
    for number in range(settings.steps):
        carried = compiled(number, carried)
    return carried[0]


def check_loss(name: str, output: Any, target: Any, *, is_mean: bool = True) -> None:
    """Check that the loss of a batch is one finite float, with a gradient that is right.

    If it `is_mean` over the examples, as accumulating steps assumes, a batch twice over has it too.
    """
    with contract("loss", name) as entry:
        module, _, procedure = entry.target.partition(":")
        loss = Interpreter(registry.installed()).evaluate(f"(require {module}) {procedure}")

        def measure(output: Any, target: Any) -> Any:
            return one_float("a loss", machine.call(loss, Tensor(output), Tensor(target)), None)

        output, target = jnp.asarray(output, float), jnp.asarray(target)
        target = target.astype(float) if dtypes.is_float(target.dtype) else target
        require(np.isfinite(value := measure(output, target)), f"is {value}")
        require(np.any(jax.grad(measure)(output, target)), "has a gradient of 0")
        require_right_gradient(lambda x: measure(jnp.asarray(x), target), output)
        is_same = are_close(measure(output[::-1], target[::-1]), value)
        require(is_same, "depends on the order of the examples")
        if is_mean:
            twice = measure(*(jnp.concatenate([x, x]) for x in (output, target)))
            require(are_close(twice, value), f"is no mean: {value:g}, and {twice:g} twice over")
