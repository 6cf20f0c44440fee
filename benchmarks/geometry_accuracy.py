"""The float32 error of the ball's maps against mpmath, beside geoopt's, as a Markdown table.

    python benchmarks/geometry_accuracy.py

It exits with 1 if ours is anywhere worse than geoopt's by more than rounding.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import geoopt
import jax
import mpmath
import numpy as np
import torch

from eshkol_geometry import Ball

NORMS = {"0": 0, "0.5": 0.5, "0.9": 0.9, "1 - 1e-3": 1 - 1e-3, "1 - 1e-6": 1 - 1e-6}
GAPS = 1e-6, 1e-3, 0.5
SAMPLES, SIZE = 50, 8
ROUNDING = 8 * np.finfo("float32").eps

mpmath.mp.dps = 60


def pairs(norm: float, gap: float) -> tuple[np.ndarray, np.ndarray]:
    """Return points of that norm, and others as far out that lie about `gap` from them."""
    x, step = np.random.default_rng(0).normal(size=(2, SAMPLES, SIZE))
    x *= norm / np.linalg.norm(x, axis=-1, keepdims=True)
    y = x + gap * step / np.linalg.norm(step, axis=-1, keepdims=True)
    y *= norm / np.linalg.norm(y, axis=-1, keepdims=True) if norm else 1
    return x.astype("float32"), y.astype("float32")


def exactly(x: Any, y: Any, v: Any) -> list[Any]:
    """Return the distance, its gradient in `x`, the log map and the exp map, by the textbook."""
    x, y, v = (mpmath.matrix(each.tolist()) for each in (x, y, v))

    def added(a: Any, b: Any) -> Any:
        cross, aa, bb = 2 * mpmath.fdot(a, b), mpmath.fdot(a, a), mpmath.fdot(b, b)
        return ((1 + cross + bb) * a + (1 - aa) * b) / (1 + cross + aa * bb)

    room, heading, speed = 1 - mpmath.fdot(x, x), added(-x, y), mpmath.norm(v)
    distance, unit = 2 * mpmath.atanh(mpmath.norm(heading)), heading / mpmath.norm(heading)
    reached = added(x, mpmath.tanh(speed / room) * v / speed)
    return [[distance], -2 / room * unit, room / 2 * distance * unit, reached]


def ours(x: Any, y: Any, v: Any) -> list[Any]:
    ball = Ball()
    slopes = jax.grad(lambda x: ball.distance(x, y).sum())(x)
    return [ball.distance(x, y)[:, None], slopes, ball.log_map(x, y), ball.exp_map(x, v)]


def geoopts(*arrays: np.ndarray) -> list[Any]:
    ball, (x, y, v) = geoopt.PoincareBall(), (torch.tensor(a, requires_grad=True) for a in arrays)
    distance = ball.dist(x, y, keepdim=True)
    results = (
        distance,
        *torch.autograd.grad(distance.sum(), x),
        ball.logmap(x, y),
        ball.expmap(x, v),
    )
    return [result.detach() for result in results]


def errors(found: list[Any], wanted: list[np.ndarray]) -> Iterator[float]:
    for result, truth in zip(found, wanted, strict=True):
        miss = np.linalg.norm(np.asarray(result, float) - truth, axis=-1)
        yield float(np.max(np.nan_to_num(miss, nan=np.inf) / np.linalg.norm(truth, axis=-1)))


def main() -> int:
    print("| Norm | Gap | Distance | Its gradient | Log map | Exp map |\n" + "| --- " * 6 + "|")
    is_worse = False
    for name, norm in NORMS.items():
        for gap in GAPS:
            x, y = pairs(norm, gap)
            v = (y - x) * np.float32(1 - norm**2)
            columns = zip(*map(exactly, x, y, v), strict=True)
            wanted = [np.array([[*map(float, row)] for row in column]) for column in columns]
            cells = list(zip(*(errors(f(x, y, v), wanted) for f in (ours, geoopts)), strict=True))
            is_worse |= any(mine > other + ROUNDING for mine, other in cells)
            print(f"| {name} | {gap:g} |", *(f"{a:.0e} ({b:.0e}) |" for a, b in cells))
    return int(is_worse)


if __name__ == "__main__":
    sys.exit(main())
