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
_CHECKPOINTS, _FEWEST_STEPS = 32, 10
_STEP_SHARE = 0.03
"""The errors of steps add up, so each is held to this share of the tolerance."""


@dataclass(frozen=True)
class Settings:
    method: str
    rtol: Any
    atol: Any
    step: Any
    longest_step: Any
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
        for option in "rtol", "atol", "step", "longest-step":
            if (x := given[option]) is not False:
                if not isinstance(x, float | Array) or jnp.ndim(x):
                    raise EshkolError("wrong-type", f"ode-solve needs a number as its :{option}")
                ensure(x > 0, "out-of-range", f"ode-solve needs its :{option} to be above 0")
        is_fixed, dtype = given["step"] is not False, _dtype_of(start)
        if given["method"] == "euler" and not is_fixed:
            raise EshkolError("usage", "euler cannot choose its steps", hint="give it :step")
        if is_fixed and (given["rtol"] is not False or given["atol"] is not False):
            message = "a fixed :step leaves no way to meet a tolerance"
            raise EshkolError("usage", message, hint="give one or the other")
        rtol = _DEFAULT_TOLERANCE[dtype.name] if given["rtol"] is False else given["rtol"]
        atol = rtol / 100 if given["atol"] is False else given["atol"]
        least = _LEAST_TOLERANCE[dtype.name]
        ensure(rtol >= least, "out-of-range", f"in {dtype}, :rtol must be {least:.0e} or more")
        step, longest = (None if given[x] is False else given[x] for x in ("step", "longest-step"))
        method, count, adjoint = (given[x] for x in ("method", "max-steps", "adjoint"))
        return Settings(method, rtol, atol, step, longest, count, adjoint)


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


def _stepping(settings: Settings, span: Array) -> tuple[Any, Any]:
    dtype = span.dtype
    rtol, atol = (jnp.asarray(x * _STEP_SHARE, dtype) for x in (settings.rtol, settings.atol))
    method = _METHODS[settings.method]
    if settings.step is None:
        longest = span / _FEWEST_STEPS if settings.longest_step is None else settings.longest_step
        longest = jax.lax.stop_gradient(jnp.asarray(longest, dtype))
        return method(), diffrax.PIDController(rtol, atol, dtmax=longest, norm=optimistix.max_norm)
    is_implicit = issubclass(method, diffrax.AbstractImplicitSolver)
    solver = method(root_finder=optimistix.Newton(rtol, atol)) if is_implicit else method()
    return solver, diffrax.ConstantStepSize()


def _rates(elapsed: Array, state: Any, given: Any) -> Any:
    """Return the rates of the state and of its probe, if it has one.

    A state at rest has no error, so its steps would grow until its derivatives were unstable. The
    probe follows the linearised dynamics, as they do, and so lets the controller see their error.
    """
    (y, probe), (field, origin, push) = state, given
    time = origin + elapsed.astype(origin.dtype)
    if probe is None:
        return field(y, time), None
    fixed, at, now = jax.lax.stop_gradient((field, y, time))
    (pulled,) = jax.vjp(lambda y: fixed(y, now), at)[1](probe)
    return field(y, time), jax.tree.map(jnp.add, pulled, push)


def _arbitrary(like: Any) -> Any:
    return jax.tree.map(
        lambda x: jnp.cos(jnp.arange(x.size) ** 2.0).astype(x.dtype).reshape(x.shape), like
    )


def integrate(dynamics: Callback, start: Any, times: Array, settings: Settings) -> Any:
    """Return the states at `times`, stacked. The first of them is `start`."""
    times = times.astype(float)
    field = dynamics.traced(start, origin := times[0])
    _require_alike(start, jax.eval_shape(field, start, origin))
    gaps = jnp.diff(times)
    is_ordered = jnp.isfinite(times).all() & ((gaps >= 0).all() | (gaps <= 0).all())
    ensure(is_ordered, "out-of-range", "the times must be finite, and all rise or all fall")
    # The solver counts from the start, or f32 would round a late time's steps away.
    elapsed = jnp.where(is_ordered, times - origin, 0).astype(_dtype_of(start))
    end = jax.lax.stop_gradient(jnp.where(elapsed[-1] == 0, 1, elapsed[-1]))
    (solver, controller), adjoint = _stepping(settings, jnp.abs(end)), _adjoint(settings.adjoint)
    is_probed = differentiations() and settings.step is None and not isinstance(adjoint, _Backsolve)
    probe = _arbitrary(start) if is_probed else None
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(_rates),
        solver,
        jnp.zeros_like(end),
        elapsed[-1],
        None if settings.step is None else (jnp.sign(end) * settings.step).astype(end.dtype),
        (start, probe),
        (field, origin, jax.tree.map(lambda x: x / end, probe)),
        saveat=diffrax.SaveAt(ts=elapsed) if len(times) > 2 else diffrax.SaveAt(t0=True, t1=True),
        stepsize_controller=controller,
        adjoint=adjoint,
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
    return solution.ys[0]


def _require_alike(state: Any, rate: Any) -> None:
    ours, theirs = (jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x) for x in (state, rate))
    if str(jax.tree.flatten(ours)) != str(jax.tree.flatten(theirs)):
        message = f"the dynamics must give the like of the state, {ours}, but give {theirs}"
        raise EshkolError(
            "shape-mismatch", message, hint="they are called as (dynamics state time)"
        )
