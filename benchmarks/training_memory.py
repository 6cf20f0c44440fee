"""The memory of `train`: with activations checkpointed and not, and on ten times the data.

    python benchmarks/training_memory.py

Each run is a process of its own, and the figure is its peak resident size. Activations are what a
run adds to that of the same model on batches of one short example.
"""

from __future__ import annotations

import resource
import statistics
import tempfile
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

LAYERS, WIDTH, BATCH, LENGTH = 12, 128, 32, 256
SHARD_ROWS, SHARDS = 8192, 4

SOURCE = """
(require eshkol/xla eshkol/attention)

(define (block x p)
  (let* ([heads (map (lambda (w) (split-heads (linear x w) 4)) [p.query p.key p.value])]
         [x (layer-norm (+ x (linear (merge-heads (apply attention heads)) p.output)))])
    (layer-norm (+ x (linear (gelu (linear x p.up)) p.down)))))

(define (forward p [x : (Tensor f32 [batch length 128])])
  (mean (fold block x p.layers) 1))
"""


def write_model(folder: Path) -> None:
    shapes = dict.fromkeys(["query", "key", "value", "output"], (WIDTH, WIDTH))
    shapes |= {"up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}
    weights = {
        f"layers.{n}.{name}": 0.05 * draws(*shape)
        for n in range(LAYERS)
        for name, shape in shapes.items()
    }
    folder.mkdir()
    safetensors.numpy.save_file(weights, folder / "weights.safetensors")
    (folder / "model.esk").write_text(SOURCE, "utf-8")
    (folder / "model.json").write_text('{"format_version": 1}', "utf-8")


def draws(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, "float32")


def write_shards(folder: Path, count: int, rows: int, length: int) -> Path:
    folder.mkdir()
    for number in range(count):
        np.savez(folder / f"{number}.npz", x=draws(rows, length, WIDTH), target=draws(rows, WIDTH))
    return folder


def trained(model: Path, data: Path, options: dict[str, Any]) -> tuple[float, float]:
    """Return the peak in megabytes, and the seconds of a step."""
    import eshkol_port

    history = eshkol_port.train(eshkol_port.load(model), data, loss="mse", **options).history
    seconds = statistics.median(each["seconds"] for each in history)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, seconds


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        get_context("spawn").Pool(1, maxtasksperchild=1) as pool,
    ):
        write_model(model := Path(name, "model"))

        def run(data: Path, **options: Any) -> tuple[float, float]:
            return pool.apply(trained, (model, data, options))

        short = write_shards(Path(name, "short"), 1, 1, 1)
        long = write_shards(Path(name, "long"), 1, BATCH, LENGTH)
        rest, _ = run(short, steps=3)
        (kept, plain), (fewer, slower) = (
            run(long, steps=3, batch_size=BATCH, checkpoint_activations=x) for x in (False, True)
        )
        share, time = (fewer - rest) / (kept - rest), slower / plain
        print(f"activations: {kept - rest:.0f} MB; checkpointed, {share:.2f} in {time:.2f}x time")
        small, large = (
            run(write_shards(Path(name, str(n)), n, SHARD_ROWS, 16), steps=3)[0]
            for n in (SHARDS, 10 * SHARDS)
        )
        size = SHARDS * SHARD_ROWS * 17 * WIDTH * 4 / 2**20
        print(f"on {size:.0f} MB of data: {small:.0f} MB; on ten times that, {large / small:.2f}")
