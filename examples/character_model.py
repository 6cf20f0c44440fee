"""Train a character-level qLLM with geodesic attention, sample from it, and export it.

    python examples/character_model.py [TEXT]

Without a file it reads the language reference that comes with Python. It writes the model folder
`characters`, and `characters.onnx`.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
from optax import softmax_cross_entropy_with_integer_labels

import eshkol_port
import eshkol_qllm

CONTEXT = 64


def examples(ids: np.ndarray, stride: int) -> dict[str, np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(ids, CONTEXT + 1)[::stride]
    return {"input_ids": windows[:, :-1], "target": windows[:, 1:]}


def bigram_loss(seen: np.ndarray, held_out: dict[str, np.ndarray], size: int) -> float:
    counts = np.full((size, size), 0.03)
    np.add.at(counts, (seen[:-1], seen[1:]), 1)
    shares = counts / counts.sum(1, keepdims=True)
    return float(-np.log(shares[held_out["input_ids"], held_out["target"]]).mean())


def read_text() -> str:
    whole = (
        Path(sys.argv[1]).read_text("utf-8-sig") if sys.argv[1:] else "\n\n".join(topics.values())
    )
    # The reference repeats paragraphs, which would put the held-out text among that which is seen.
    paragraphs = (re.sub(r"\s+", " ", each).strip() for each in whole.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def main(steps: int = 1200) -> tuple[float, float, float]:
    text = read_text()
    alphabet, ids = np.unique(list(text), return_inverse=True)
    seen, unseen = np.split(ids, [len(ids) * 9 // 10])
    config = {
        "dim": 64,
        "hidden_dim": 256,
        "num_heads": 4,
        "num_layers": 2,
        "vocab_size": len(alphabet),
        "max_seq_len": CONTEXT,
        "alphabet": "".join(alphabet),
        "scoring": "geodesic",
        "positional_encoding": "learned",
    }
    model = eshkol_port.train(
        eshkol_qllm.new_model(config),
        examples(seen, stride=8),
        loss="cross-entropy",
        learning_rate=0.006,
        steps=steps,
        schedule="cosine",
        warmup=steps // 12,
        clip_norm=1,
        progress=lambda step, _, loss: (
            None if step % 200 else print(f"step {step}: loss {loss:.3f}")
        ),
    ).model

    held_out = examples(unseen, stride=CONTEXT)
    inputs = {"input_ids": np.array(held_out["input_ids"])}
    logits = model(inputs)["logits"]
    loss = float(softmax_cross_entropy_with_integer_labels(logits, held_out["target"]).mean())
    bigram = bigram_loss(seen, held_out, len(alphabet))
    print(f"{len(text):,} characters. Held out: {loss:.3f} nats each; by bigrams, {bigram:.3f}.")
    print(eshkol_qllm.sample(model, text[:20], 300, temperature=0.7))

    model.save("characters", force=True)
    model.export("characters.onnx", force=True)
    session = onnxruntime.InferenceSession("characters.onnx", providers=["CPUExecutionProvider"])
    mismatch = float(np.abs(session.run(None, inputs)[0] - logits).max() / np.abs(logits).max())
    print(f"ONNX Runtime agrees within {mismatch:.0e} of the largest logit.")
    return loss, bigram, mismatch


if __name__ == "__main__":
    main()
