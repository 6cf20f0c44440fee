"""Draws from a density on unconstrained tensors, by BlackJAX.

The samplers see one vector in the widest float, whatever dtypes the model computes in.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax
from blackjax.adaptation.base import get_filter_adapt_info_fn
from jax import Array, lax

from eshkol_port.plugin import Callback, EshkolError, differentiations, ensure

_STARTS_TRIED, _STARTS_WITHIN = 16, 2.0
_DRAWS_IN_A_STEP, _DRAWS_TO_JUDGE, _EVEN_WEIGHTS = 16, 1000, 0.1
_LEAST_COUNTS = {"num-samples": 4, "warmup": 1, "chains": 1, "leapfrog-steps": 1, "steps": 1}


class _Target:
    def __init__(self, log_density: Callback, like: Sequence[Array], settings: Mapping) -> None:
        if differentiations():
            hint = "differentiate elbo or log-prob instead, or call infer outside the gradient"
            raise EshkolError("not-differentiable", "infer has no gradient", hint=hint)
        for name, least in _LEAST_COUNTS.items():
            if type(settings[name]) is not int or settings[name] < least:
                raise EshkolError("usage", f"infer needs :{name} to be a count of {least} or more")
        self._like, self.size = like, sum(x.size for x in like)
        self._function = log_density.traced(list(like))

    def parted(self, vectors: Array) -> list[Array]:
        parts = jnp.split(vectors, np.cumsum([x.size for x in self._like])[:-1].tolist(), -1)
        pairs = zip(parts, self._like, strict=True)
        return [part.reshape(*part.shape[:-1], *x.shape).astype(x.dtype) for part, x in pairs]

    def __call__(self, vector: Array) -> Array:
        return self._function(self.parted(vector)).astype(vector.dtype)

    def start(self, key: Array) -> tuple[Array, Array]:
        """Return a random point, and whether the density and its gradient are finite there."""

        def attempt(state: Any) -> Any:
            within = _STARTS_WITHIN * 0.75 ** state[0]
            x = within * jax.random.uniform(
                jax.random.fold_in(key, state[0]), (self.size,), float, -1
            )
            value, slope = jax.value_and_grad(self)(x)
            return state[0] + 1, x, jnp.isfinite(value) & jnp.isfinite(slope).all()

        first = 0, jnp.zeros(self.size), jnp.asarray(False)
        return lax.while_loop(lambda s: ~s[2] & (s[0] < _STARTS_TRIED), attempt, first)[1:]


def _require_start(is_finite: Array) -> None:
    message = "infer found no start at which the model's density and its gradient are finite"
    ensure(is_finite, "no-solution", message)


def hamiltonian(log_density: Callback, like: list, key: Array, settings: Mapping) -> dict[str, Any]:
    """Return the draws, with one chain after another, and how many diverged."""
    target, share = _Target(log_density, like, settings), settings["target-acceptance"]
    ensure((share > 0) & (share < 1), "out-of-range", ":target-acceptance must lie from 0 to 1")
    is_nuts = settings["method"] == "nuts"
    algorithm = blackjax.nuts if is_nuts else blackjax.hmc
    length = {} if is_nuts else {"num_integration_steps": settings["leapfrog-steps"]}
    adaptation = blackjax.window_adaptation(
        algorithm,
        target,
        target_acceptance_rate=share,
        adaptation_info_fn=get_filter_adapt_info_fn(),
        **length,
    )

    def chain(key: Array) -> Any:
        starting, warming, drawing = jax.random.split(key, 3)
        start, is_finite = target.start(starting)
        (state, tuned), _ = adaptation.run(warming, start, settings["warmup"])

        def step(state: Any, key: Array) -> Any:
            # A path of one fixed length may come back to where it began, every time.
            jittering, moving = jax.random.split(key)
            factor = 1 if is_nuts else jax.random.uniform(jittering, (), float, 0.3, 1)
            kernel = algorithm(target, **tuned | {"step_size": tuned["step_size"] * factor})
            state, facts = kernel.step(moving, state)
            return state, (state.position, facts.is_divergent)

        _, draws = lax.scan(step, state, jax.random.split(drawing, settings["num-samples"]))
        return draws, is_finite

    (draws, diverged), is_finite = lax.map(chain, jax.random.split(key, settings["chains"]))
    _require_start(is_finite)
    return {"draws": target.parted(draws.reshape(-1, target.size)), "divergences": diverged.sum()}


def variational(log_density: Callback, like: list, key: Array, settings: Mapping) -> dict[str, Any]:
    """Return draws of the normal that fits best, and Pareto's k for how well it does."""
    target, steps = _Target(log_density, like, settings), settings["steps"]
    ensure(settings["learning-rate"] > 0, "out-of-range", ":learning-rate must be above 0")
    is_full = settings["method"] == "full-rank-vi"
    family = blackjax.vi.fullrank_vi if is_full else blackjax.vi.meanfield_vi
    rate = optax.cosine_decay_schedule(1.0, steps)
    adam = optax.adam(lambda step: settings["learning-rate"] * rate(step), b2=0.99)
    fitting, drawing, judging = jax.random.split(key, 3)
    step = partial(family.step, logdensity_fn=target, optimizer=adam, num_samples=_DRAWS_IN_A_STEP)
    start = family.init(jnp.zeros(target.size), adam)
    state, _ = lax.scan(lambda x, key: step(key, x), start, jax.random.split(fitting, steps))
    message = "variational inference met a density that is not finite; try a lower :learning-rate"
    ensure(jnp.isfinite(state.mu), "no-solution", message)
    make = family.generate_fullrank_logdensity if is_full else family.generate_meanfield_logdensity
    trials = family.sample(judging, state, _DRAWS_TO_JUDGE)
    return {
        "draws": target.parted(family.sample(drawing, state, settings["num-samples"])),
        "pareto-k": _pareto_k(target, make(*state[:2]), trials),
    }


def _pareto_k(target: Callable, approximation: Callable, trials: Array) -> Array:
    """Weights that are all but equal have no tail to fit."""
    ratios = lax.map(lambda x: target(x) - approximation(x), trials)
    shape = blackjax.diagnostics.psis_weights(ratios)[1]
    return jnp.where(ratios.std() < _EVEN_WEIGHTS, 0, jnp.nan_to_num(shape, nan=jnp.inf))
