"""The demo's files: a model, and sentences labelled by whether most of their tokens are odd."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx

from eshkol_demo.transformer import VOCABULARY, build


def write(folder: Path) -> None:
    random = np.random.default_rng(0)
    onnx.save(build(random), folder / "tiny.onnx")
    np.savez(folder / "train.npz", **_sentences(2048, 12, random))
    np.savez(folder / "test.npz", **_sentences(200, 12, random))


def accuracy(folder: Path) -> float:
    with np.load(folder / "scores.npz") as scores, np.load(folder / "test.npz") as test:
        return float(np.mean(scores["logits"].argmax(-1) == test["target"]))


def _sentences(count: int, length: int, random: np.random.Generator) -> dict:
    odd_lengths = 2 * random.integers(1, length // 2, (count, 1)) + 1
    mask = (np.arange(length) < odd_lengths).astype(np.int64)
    tokens = random.integers(1, VOCABULARY, (count, length)) * mask
    target = (2 * (tokens % 2).sum(1) > mask.sum(1)).astype(np.int64)
    return {"input_ids": tokens, "attention_mask": mask, "target": target}
