"""The time of geodesic attention, forward and backward, as ratios to two peers.

    python benchmarks/geodesic_attention.py

The peers are dot-product attention in plain JAX, and the same attention through geoopt's `dist`.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import geoopt
import jax
import numpy as np
import torch

from eshkol_geometry import geodesic_attention

SHAPE = 4, 8, 256, 64
ROUNDS, GEOOPT_ROUNDS = 40, 3


def dot_product_attention(queries: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    return jax.nn.softmax(queries @ keys.mT / SHAPE[-1] ** 0.5) @ values


def differentiated(attention: Callable[..., jax.Array]) -> Any:
    return jax.jit(jax.value_and_grad(lambda *x: (attention(*x) ** 2).sum(), (0, 1, 2)))


def through_geoopt(*arrays: np.ndarray) -> tuple[float, list[Any]]:
    queries, keys, values = tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    ball = geoopt.PoincareBall()
    distances = ball.dist(ball.projx(queries)[..., None, :], ball.projx(keys)[..., None, :, :])
    loss = (torch.softmax(-distances, -1) @ values).square().sum()
    loss.backward()
    return loss.item(), [tensor.grad for tensor in tensors]


def seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def main() -> None:
    queries, keys, values = (0.08 * np.random.default_rng(0).normal(size=(3, *SHAPE))).astype("f")
    ours, plain = differentiated(geodesic_attention), differentiated(dot_product_attention)
    for mine, theirs in zip(
        ours(queries, keys, values)[1], through_geoopt(queries, keys, values)[1], strict=True
    ):
        np.testing.assert_allclose(mine, theirs, atol=1e-3 * np.abs(mine).max())
    twins = np.repeat(keys[..., ::2, :], 2, -2)
    cases = {
        "distinct points": (ours, queries, keys),
        "each query is a key": (ours, keys, keys),
        "each query is two keys": (ours, twins, twins),
        "dot product": (plain, queries, keys),
    }
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(ROUNDS):
        for name, (function, *points) in cases.items():
            times[name].append(seconds(function, *jax.device_put([*points, values])))
    medians = {name: statistics.median(each) for name, each in times.items()}
    peer = statistics.median(
        seconds(through_geoopt, queries, keys, values) for _ in range(GEOOPT_ROUNDS)
    )
    dot_product = medians.pop("dot product")
    print(f"dot product {dot_product * 1e3:.1f} ms, geoopt {peer * 1e3:.0f} ms")
    for name, median in medians.items():
        ratios = f"{median / dot_product:.2f} of dot product, {peer / median:.0f} times as fast"
        print(f"{name}: {ratios} as geoopt")
    compiled = ours.lower(queries, keys, values).compile()
    scores = 4 * np.prod(SHAPE[:-1]) * SHAPE[-2]
    memory = compiled.memory_analysis().temp_size_in_bytes
    print(f"working memory: {memory / scores:.1f} score matrices")


if __name__ == "__main__":
    main()
