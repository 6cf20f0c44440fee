"""Activation checkpointing for any function: its trace is cut where little passes between parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from eshkol_lang.transforms.checkpointing import made_again


def recomputed(function: Callable[[Any], Any], point: Any) -> Any:
    """Return `function(point)`, such that a backward pass keeps only what crosses the cuts."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(point)
    jaxpr, steps = closed.jaxpr, closed.jaxpr.eqns
    values = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    values |= zip(jaxpr.invars, jax.tree.leaves(point), strict=True)
    last_read = {x: n for n, step in enumerate(steps) for x in _variables(step.invars)}
    last_read |= dict.fromkeys(_variables(jaxpr.outvars), len(steps))
    for start, end in pairwise([0, *_cuts(steps, last_read), len(steps)]):
        part = steps[start:end]
        read = dict.fromkeys(x for step in part for x in _variables(step.invars) if x in values)
        made = [x for step in part for x in step.outvars if last_read.get(x, -1) >= end]
        piece = jaxpr.replace(constvars=[], invars=[*read], outvars=made, eqns=part)
        run = partial(jax.core.eval_jaxpr, piece, [], *(values[x] for x in read))
        values |= zip(made, made_again(run), strict=True)
    results = (values[x] if isinstance(x, Var) else x.val for x in jaxpr.outvars)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _variables(atoms: Sequence[Any]) -> list[Var]:
    return [each for each in atoms if isinstance(each, Var)]


def _bytes(x: Any) -> int:
    return math.prod(getattr(x.aval, "shape", ())) * getattr(x.aval.dtype, "itemsize", 8)


def _cuts(steps: Sequence[Any], last_read: dict[Var, int]) -> list[int]:
    """Parts make about equally many bytes. Their count balances one's bytes with the cuts'."""
    changes = np.zeros(len(steps) + 2, np.int64)
    for position, step in enumerate(steps):
        for x in step.outvars:
            changes[position + 1] += _bytes(x)
            changes[last_read.get(x, position) + 1] -= _bytes(x)
    crossing = np.cumsum(changes)[: len(steps)]
    made = np.array([*accumulate(sum(map(_bytes, step.outvars)) for step in steps)])
    count = int(math.sqrt(made[-1] / max(1, np.median(crossing)))) if steps else 0
    marks = np.searchsorted(made, made[-1] * (np.arange(count) + 0.5) / count) if count else []
    return [int(a + np.argmin(crossing[a:b])) for a, b in pairwise(marks) if 0 < a < b]
