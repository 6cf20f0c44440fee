"""An initial value problem, by Diffrax."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import diffrax
import equinox
import jax
import jax.numpy as jnp
import optimistix
from jax import Array

from eshkol_port.plugin import Callback, EshkolError, differentiations, ensure

_METHODS = {
    "dopri5": diffrax.Dopri5,
    "dopri8": diffrax.Dopri8,
    "tsit5": diffrax.Tsit5,
    "bosh3": diffrax.Bosh3,
    "heun": diffrax.Heun,
    "euler": diffrax.Euler,
    "kvaerno3": diffrax.Kvaerno3,
    "kvaerno5": diffrax.Kvaerno5,
}
_ADJOINTS = "checkpointed", "backsolve"
_DEFAULT_TOLERANCE = {"float32": 1e-4, "float64": 1e-7}
_LEAST_TOLERANCE = {"float32": 1e-5, "float64": 1e-13}
_CHECKPOINTS = 32
_STEP_SHARE = 0.03
"""The errors of steps add up, so each is held to this share of the tolerance."""


@dataclass(frozen=True)
class Settings:
    method: str
    rtol: Any
    atol: Any
    step: Any
    max_steps: int
    adjoint: str

    @staticmethod
    def of(given: Mapping[str, Any], start: Any) -> Settings:
        for option, choices in ("method", _METHODS), ("adjoint", _ADJOINTS):
            if not isinstance(given[option], str) or given[option] not in choices:
                message = f"ode-solve has no {option} {given[option]}"
                raise EshkolError("usage", message, hint=f"choose from {', '.join(choices)}")
        if type(given["max-steps"]) is not int or given["max-steps"] < 1:
            raise EshkolError("usage", "ode-solve needs :max-steps to be a count of 1 or more")
        is_fixed, dtype = given["step"] is not False, _dtype_of(start)
        if given["method"] == "euler" and not is_fixed:
            raise EshkolError("usage", "euler cannot choose its steps", hint="give it :step")
        if is_fixed and (given["rtol"] is not False or given["atol"] is not False):
            message = "a fixed :step leaves no way to meet a tolerance"
            raise EshkolError("usage", message, hint="give one or the other")
        rtol = _DEFAULT_TOLERANCE[dtype.name] if given["rtol"] is False else given["rtol"]
        atol = rtol / 100 if given["atol"] is False else given["atol"]
        least = _LEAST_TOLERANCE[dtype.name]
        message = (
            f"ode-solve needs an :atol above 0, and in {dtype} an :rtol of {least:.0e} or more"
        )
        ensure((rtol >= least) & (atol > 0), "out-of-range", message)
        ensure(not is_fixed or given["step"] > 0, "out-of-range", "a :step must be above 0")
        step = given["step"] if is_fixed else None
        return Settings(given["method"], rtol, atol, step, given["max-steps"], given["adjoint"])


def _dtype_of(state: Any) -> Any:
    found = {getattr(x, "dtype", None) for x in jax.tree.leaves(state)}
    if len(found) != 1 or getattr(dtype := found.pop(), "name", None) not in _DEFAULT_TOLERANCE:
        message = "ode-solve needs a state whose tensors are all f32 or all f64"
        raise EshkolError("wrong-type", message, hint="convert them with cast")
    return dtype


class _Backsolve(diffrax.BacksolveAdjoint):
    """Diffrax would take a backward solve that stops short for the gradient. Here that is NaN."""

    def loop(self, **given: Any) -> Any:
        state, statistics = super().loop(**given)
        factor = jnp.where(jax.lax.stop_gradient(state.tprev >= given["t1"]), 1, jnp.nan)
        saved = jax.tree.map(lambda y: y * factor.astype(y.dtype), state.save_state.ys)
        return equinox.tree_at(lambda x: x.save_state.ys, state, saved), statistics


def _adjoint(name: str) -> diffrax.AbstractAdjoint:
    if (modes := differentiations())[1:]:
        return diffrax.DirectAdjoint()
    if "forward" in modes:
        return diffrax.ForwardMode()
    return _Backsolve() if name == "backsolve" else diffrax.RecursiveCheckpointAdjoint(_CHECKPOINTS)


def _stepping(settings: Settings, dtype: Any) -> tuple[Any, Any]:
    rtol, atol = (jnp.asarray(x * _STEP_SHARE, dtype) for x in (settings.rtol, settings.atol))
    method = _METHODS[settings.method]
    if settings.step is None:
        return method(), diffrax.PIDController(rtol, atol, norm=optimistix.max_norm)
    is_implicit = issubclass(method, diffrax.AbstractImplicitSolver)
    solver = method(root_finder=optimistix.Newton(rtol, atol)) if is_implicit else method()
    return solver, diffrax.ConstantStepSize()


def integrate(dynamics: Callback, start: Any, times: Array, settings: Settings) -> Any:
    """Return the states at `times`, stacked. The first of them is `start`."""
    times = times.astype(dtype := _dtype_of(start))
    field = dynamics.traced(start, times[0])
    _require_alike(start, jax.eval_shape(field, start, times[0]))
    gaps = jnp.diff(times)
    is_ordered = jnp.isfinite(times).all() & ((gaps >= 0).all() | (gaps <= 0).all())
    ensure(is_ordered, "out-of-range", "the times must be finite, and all rise or all fall")
    times = jnp.where(is_ordered, times, 0)
    solver, controller = _stepping(settings, dtype)
    direction = jnp.where(times[-1] < times[0], -1, 1)
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, y, field: field(y, t.astype(dtype))),
        solver,
        times[0],
        times[-1],
        None if settings.step is None else (direction * jnp.abs(settings.step)).astype(dtype),
        start,
        field,
        saveat=diffrax.SaveAt(ts=times) if len(times) > 2 else diffrax.SaveAt(t0=True, t1=True),
        stepsize_controller=controller,
        adjoint=_adjoint(settings.adjoint),
        max_steps=settings.max_steps,
        throw=False,
    )
    ensure(
        solution.result != diffrax.RESULTS.max_steps_reached,
        "no-solution",
        f"ode-solve did not reach the end in {settings.max_steps:,} steps: the solution may blow up"
        " or be NaN; if it is stiff, try 'kvaerno5; or else raise :max-steps",
    )
    is_finite = jnp.array([jnp.isfinite(y).all() for y in jax.tree.leaves(solution.ys)]).all()
    is_solved = (solution.result == diffrax.RESULTS.successful) & is_finite
    ensure(is_solved, "no-solution", "ode-solve found no finite solution: it may blow up or be NaN")
    return solution.ys


def _require_alike(state: Any, rate: Any) -> None:
    ours, theirs = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (state, rate))
    if str(jax.tree.flatten(ours)) != str(jax.tree.flatten(theirs)):
        message = f"the dynamics must give the like of the state, {ours}, but give {theirs}"
        raise EshkolError(
            "shape-mismatch", message, hint="they are called as (dynamics state time)"
        )
