"""The time of a compiled Eshkol training step, as a ratio to the same step written in JAX.

    python benchmarks/training_step.py

The step is the loss and gradient of some blocks of `examples/transformer.esk`, and SGD. The two
versions take turns in one process, and are first checked to give the same weights.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.data import List, Record, Tensor
from eshkol_lang.errors import Source
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import Interpreter, find_on_disk

HEADS = 4
SECONDS = 20
SIZES = [(8, 64, 256, 4), (8, 32, 128, 2), (4, 16, 64, 1)]
"""The batch, the length, the width and the number of blocks."""

PROGRAM = """
(require eshkol/xla transformer)

(define (step blocks x target)
  (define (loss blocks)
    (mean (square (- (fold (lambda (x p) (block p x)) x blocks) target))))
  (let-values ([(value slopes) (value-and-gradient loss blocks)])
    (values (tree-map (lambda (w g) (- w (* 0.01 g))) blocks slopes) value)))

[(jit step) (for/list ([_ {count}]) (new-block {width} (* 4 {width}) {heads}))]
"""


def linear(x: jax.Array, p: Any) -> jax.Array:
    return x @ p["weight"] + p["bias"]


def layer_norm(x: jax.Array, p: Any) -> jax.Array:
    centered = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centered * centered).mean(-1, keepdims=True) + 1e-5)
    return centered * scale * p["weight"] + p["bias"]


def block(p: Any, x: jax.Array) -> jax.Array:
    query, key, value = (
        linear(x, p["attention"][name]).reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)
        for name in ("query", "key", "value")
    )
    attended = jax.nn.softmax(query @ key.mT / key.shape[-1] ** 0.5) @ value
    x = x + linear(attended.swapaxes(1, 2).reshape(x.shape), p["attention"]["output"])
    x = layer_norm(x, p["norm1"])
    hidden = linear(x, p["feed-forward"]["up"])
    hidden = 0.5 * hidden * (1 + jax.lax.erf(hidden * 0.5**0.5))
    return layer_norm(x + linear(hidden, p["feed-forward"]["down"]), p["norm2"])


@jax.jit
def jax_step(blocks: Any, x: jax.Array, target: jax.Array) -> Any:
    def loss(blocks: Any) -> jax.Array:
        y = x
        for p in blocks:
            y = block(p, y)
        return jnp.mean(jnp.square(y - target))

    value, slopes = jax.value_and_grad(loss)(blocks)
    return jax.tree.map(lambda w, g: w - 0.01 * g, blocks, slopes), value


def as_pytree(value: Any) -> Any:
    if isinstance(value, Record):
        return {name: as_pytree(x) for name, x in value.fields.items() if name != "heads"}
    return [*map(as_pytree, value)] if isinstance(value, List) else value.array


def seconds(step: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(step())
    return time.perf_counter() - start


def compare(batch: int, length: int, width: int, count: int) -> tuple[float, float]:
    """Return the median seconds of a step in Eshkol and in JAX."""
    text = PROGRAM.format(count=count, width=width, heads=HEADS)
    interpreter = Interpreter(find_source=find_on_disk)
    source = Source(str(Path(__file__).parents[1] / "examples" / "step.esk"), text)
    step, blocks = interpreter.run(source, interpreter.new_module(source))
    x, target = jax.random.normal(jax.random.key(0), (2, batch, length, width), "float32")
    weights = as_pytree(blocks)

    def in_eshkol() -> Any:
        return machine.call(step, blocks, Tensor(x), Tensor(target)).items

    stepped = as_pytree(in_eshkol()[0]), jax_step(weights, x, target)[0]
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-6), *stepped)
    steps = [lambda: in_eshkol()[1].array, lambda: jax_step(weights, x, target)[1]]
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for side in (0, 1, 1, 0):
            times[side].append(seconds(steps[side]))
    return statistics.median(times[0]), statistics.median(times[1])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # As on the command line.
    for size in SIZES:
        ours, theirs = compare(*size)
        print(f"{size}: Eshkol {ours * 1e3:.2f} ms, JAX {theirs * 1e3:.2f} ms, {ours / theirs:.3f}")
