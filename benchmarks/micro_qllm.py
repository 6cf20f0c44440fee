"""The time of a micro qLLM's forward and backward pass, beside Flax's, and memory over training.

    python benchmarks/micro_qllm.py

The model has 64 dimensions, 2 layers and 4 heads, and takes one sequence of 32 tokens.
"""

from __future__ import annotations

import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx

import eshkol_port
from eshkol_port.model.paths import flatten
from eshkol_qllm import new_model
from eshkol_qllm.config import read_config
from eshkol_qllm.flax_model import Qllm

SIZES = {
    "dim": 64,
    "hidden_dim": 256,
    "num_heads": 4,
    "num_layers": 2,
    "vocab_size": 256,
    "max_seq_len": 32,
}
ROUNDS = 300
IDS, TARGET = np.random.default_rng(0).integers(0, 256, (2, 1, 32))


def differentiated(logits: Callable[[Any, Any], Any], params: Any) -> Callable[[], Any]:
    def loss(params: Any, ids: Any) -> Any:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, ids), TARGET).mean()

    step = jax.jit(jax.value_and_grad(loss))
    return lambda: jax.block_until_ready(step(params, IDS))


def compare(scoring: str) -> None:
    config = SIZES | {"scoring": scoring}
    model = new_model(config, faithful=True)
    layout, state = nnx.split(Qllm(asdict(read_config(config, "micro")), flatten(model.params)))
    ours = differentiated(lambda p, ids: model.apply(p, {"input_ids": ids})["logits"], model.params)
    theirs = differentiated(lambda p, ids: nnx.merge(layout, p)(ids), state)
    np.testing.assert_allclose(ours()[0], theirs()[0], rtol=1e-5)
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for step, taken in zip((ours, theirs), times, strict=True):
            start = time.perf_counter()
            step()
            taken.append(time.perf_counter() - start)
    mine, peer = map(statistics.median, times)
    print(f"{scoring}: {mine * 1e3:.2f} ms, which is {mine / peer:.2f} of Flax's time")


def memory() -> None:
    peaks = []
    eshkol_port.train(
        new_model(SIZES | {"scoring": "geodesic"}, faithful=True),
        {"input_ids": IDS, "target": TARGET},
        loss="cross-entropy",
        steps=1100,
        progress=lambda *_: peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss),
    )
    print(f"peak memory after step 1,100 is {peaks[-1] / peaks[99]:.4f} of that after step 100")


if __name__ == "__main__":
    memory()
    for each in ("dot_product", "additive", "geodesic"):
        compare(each)
