"""The time of a compiled gradient by `reverse-mode`, as a ratio to that by `gradient`.

    python benchmarks/reverse_mode.py [MODEL.onnx]

The model takes token ids, a mask and token types, and is MiniLM from the hub unless given. The two
ways take turns in one process, and are first checked to give the same gradient.
"""

from __future__ import annotations

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.data import Tensor
from eshkol_lang.errors import Source
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk
from eshkol_lang.transforms import trees
from eshkol_port import registry

SECONDS = 10
PROGRAM = """
(require eshkol/xla eshkol/layers eshkol/reverse-mode transformer)
{}
[p (jit (reverse-mode loss)) (jit (gradient loss))]
"""
WORKLOADS = {
    "An MLP of four layers, 256 by 512": """
        (define p (for/list ([_ 4]) (make-linear 512 512)))
        (define x (randn [256 512]))
        (define (loss p) (mean (square (fold (lambda (x p) (tanh (linear x p))) x p))))""",
    "A transformer block, 8 by 64 by 256": """
        (define p (new-block 256 1024 4))
        (define x (randn [8 64 256]))
        (define (loss p) (mean (sin (block p x))))""",
    "MiniLM from its ONNX file, 4 by 32": """
        (define model (import-onnx MODEL))
        (define p (get-params model))
        (define ids (reshape (arange 128 :dtype i64) [4 32]))
        (define (loss p) (mean (sin ((set-params model p) ids (+ 1 (* 0 ids)) (* 0 ids)))))""",
    "A loop of 400 turns, 64 by 128": """
        (define p (make-linear 128 128))
        (define x (randn [64 128]))
        (define (loss p)
          (do ([i 0 (+ i 1)] [y x (tanh (+ x (linear y p)))]) ((= i 400) (mean y))))""",
}


def timed(slope: Any, point: Any) -> tuple[float, list[Any]]:
    start = time.perf_counter()
    leaves = trees.leaves(machine.call(slope, point), lambda x: isinstance(x, Tensor))
    arrays = jax.block_until_ready([each.array for each in leaves])
    return time.perf_counter() - start, arrays


def compare(text: str) -> str:
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    source = Source(str(Path(__file__).parents[1] / "examples" / "slope.esk"), PROGRAM.format(text))
    point, *ways = interpreter.run(source, interpreter.new_module(source))
    (our_start, ours), (their_start, theirs) = (timed(way, point) for way in ways)
    scale = max(np.abs(x).max() for x in theirs)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 0, 1e-4 * scale), ours, theirs)
    times: list[list[float]] = [[], []]
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        for side in (0, 1, 1, 0):
            times[side].append(timed(ways[side], point)[0])
    our_time, their_time = map(statistics.median, times)
    return (
        f"{their_time * 1e3:.1f} ms | {our_time / their_time:.2f} | {our_start / their_start:.1f}"
    )


def minilm() -> str:
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)  # As on the command line.
    path = json.dumps(sys.argv[1] if sys.argv[1:] else minilm(), ensure_ascii=False)
    for name, text in WORKLOADS.items():
        print(f"| {name} | {compare(text.replace('MODEL', path))} |", flush=True)
