"""Best-first search."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import jax
import numpy as np

from eshkol_port.plugin import Callback, EshkolError


def _key(state: Any) -> Hashable:
    leaves, layout = jax.tree.flatten(state)
    return layout, *((x.shape, x.tobytes()) if isinstance(x, jax.Array) else x for x in leaves)


def _is_true(answer: Any) -> bool:
    if not isinstance(answer, jax.Array) or answer.dtype != bool:
        return answer is not False
    if answer.size != 1:
        raise EshkolError("wrong-type", "the test of a search must give one truth, and not a mask")
    return bool(answer.item())


def _costs(policy: Any, states: list[Any]) -> list[float]:
    if policy is False or not states:
        return [0.0] * len(states)
    if not isinstance(policy, Callback):
        raise EshkolError("wrong-type", "the :policy of a search must be a procedure")
    given, costs = policy(states), np.empty(())
    with suppress(TypeError, ValueError):
        costs = np.asarray(given, float)
    if costs.shape != (len(states),) or np.isnan(costs).any():
        raise EshkolError("wrong-type", "a policy must give a number for each state, and no NaN")
    return [*map(float, costs)]


def best_first(
    start: Any, successors: Callback, is_solved: Callback, policy: Any, limit: int
) -> dict[str, Any]:
    """Equal costs are taken in the order in which they were found."""
    if _is_true(is_solved(start)):
        return {"path": [start], "steps": 0}
    order, seen, steps = itertools.count(), {_key(start)}, 0
    frontier = [(0.0, next(order), [start])]
    while frontier and steps < limit:
        *_, path = heapq.heappop(frontier)
        if not isinstance(following := successors(path[-1]), list):
            raise EshkolError("wrong-type", "the successors of a state must be a list")
        new = {key: state for state in following if (key := _key(state)) not in seen}
        seen.update(new)
        steps += 1
        for state in new.values():
            if _is_true(is_solved(state)):
                return {"path": [*path, state], "steps": steps}
        for cost, state in zip(_costs(policy, [*new.values()]), new.values(), strict=True):
            heapq.heappush(frontier, (cost, next(order), [*path, state]))
    return {"path": False, "steps": steps}
