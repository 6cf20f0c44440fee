"""How `profile`'s figures for MiniLM compare with the formula, and with `model(inputs)` on a clock.

python benchmarks/profile_accuracy.py
"""

from __future__ import annotations

import statistics
import timeit
from functools import partial

import numpy as np
from huggingface_hub import hf_hub_download

import eshkol_port

LAYERS, WIDTH, HIDDEN, ROUNDS = 6, 384, 1536, 5


def by_formula(batch: int, length: int) -> int:
    """Four projections, two dense layers, and the two products of attention."""
    return 2 * LAYERS * batch * length * WIDTH * (4 * WIDTH + 2 * HIDDEN + 2 * length)


if __name__ == "__main__":
    eshkol_port.tune()
    model = eshkol_port.import_model(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for shape in (1, 16), (8, 128):
        inputs = dict.fromkeys(model.input_names, np.ones(shape, "int64"))
        to_own, to_call = [], []
        for _ in range(ROUNDS):
            profile = eshkol_port.profile(model, inputs)
            rows = sum(row["seconds"] for row in profile.lines)
            to_own.append(rows / profile.seconds)
            to_call.append(
                rows / statistics.median(timeit.repeat(partial(model, inputs), number=1))
            )
        flops = profile.flops / by_formula(*shape)
        own, call = map(statistics.median, (to_own, to_call))
        print(f"{shape}: FLOPs {flops:.3f}; rows {own:.2f} of the whole, {call:.2f} of a call")
