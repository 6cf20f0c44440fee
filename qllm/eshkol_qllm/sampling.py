"""Text from a model that gives the logits of each next token."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import type_of
from eshkol_port import Model
from eshkol_port._arguments import finite_number, require, whole_number
from eshkol_port.model.model import require_model
from eshkol_qllm.config import METADATA_KEY, Config, read_config

_BYTES = 256


def sample(
    model: Model,
    prompt: str | Sequence[int],
    length: int = 200,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    seed: int = 0,
) -> Any:
    """Return `prompt` and `length` more tokens: as text for text, and else as a list of ids.

    Text needs a configuration with an `alphabet`, or with a token for each byte. The model sees the
    last `max_seq_len` tokens. At the temperature 0, it takes the likeliest.
    """
    require_model(model)
    length = whole_number("the length", length, least=0)
    require(
        finite_number("a temperature", temperature) >= 0, "a temperature", "0 or more", temperature
    )
    top_k = None if top_k is None else whole_number("top-k", top_k, least=1)
    if METADATA_KEY not in model._provenance.metadata:
        raise EshkolError("model", "only a qLLM can be sampled from, and this model is not one")
    config = read_config(model._provenance.metadata[METADATA_KEY], "the model")
    ids = _encode(prompt, config)
    predict = _Predictor(model, config)
    random = np.random.default_rng(whole_number("the seed", seed, least=0))
    for _ in range(length):
        logits = predict(ids)
        likeliest = np.argsort(-logits, kind="stable")[:top_k]
        noisy = logits[likeliest] + temperature * random.gumbel(size=len(likeliest))
        ids.append(int(likeliest[np.argmax(noisy)]))
    if not isinstance(prompt, str):
        return ids
    alphabet = config.alphabet
    return "".join(alphabet[n] for n in ids) if alphabet else bytes(ids).decode(errors="replace")


def _encode(prompt: str | Sequence[int], config: Config) -> list[int]:
    require(
        isinstance(prompt, Sequence | np.ndarray), "the prompt", "text or a list of ids", prompt
    )
    if not len(prompt):
        raise EshkolError("usage", "the prompt is empty, and the model needs a token to start from")
    if not isinstance(prompt, str):
        ids = [whole_number("a token", each, least=0) for each in prompt]
        require(max(ids) < config.vocab_size, "a token", f"below {config.vocab_size}", max(ids))
        return ids
    if config.alphabet:
        if unknown := [each for each in prompt if each not in config.alphabet]:
            raise EshkolError("usage", f"the model's alphabet has no {unknown[0]!r}")
        return [*map(config.alphabet.index, prompt)]
    if config.vocab_size != _BYTES:
        hint = "give the prompt as ids, with --tokens; or give the configuration an alphabet"
        raise EshkolError(
            "usage", "the model does not say what text its tokens stand for", hint=hint
        )
    return list(prompt.encode(errors="surrogateescape"))


class _Predictor:
    """Padding spares a compilation for each length. It is used if it changes no earlier logit."""

    def __init__(self, model: Model, config: Config) -> None:
        self.model, self.config = model, config
        self.ignores_padding = all(block.causal for block in config.blocks) and np.array_equal(
            self._logits([0, 0][: config.max_seq_len])[0],
            self._logits([0, config.vocab_size - 1][: config.max_seq_len])[0],
        )

    def __call__(self, ids: list[int]) -> np.ndarray:
        limit = self.config.max_seq_len
        seen = ids[-limit:]
        padded = min(limit, max(64, 1 << (len(seen) - 1).bit_length()))
        padding = [0] * (padded - len(seen)) * self.ignores_padding
        logits = self._logits(seen + padding)[len(seen) - 1].astype(float)
        if not np.isfinite(logits.max()):
            raise EshkolError("model", "the model's logits are not finite")
        return logits

    def _logits(self, ids: list[int]) -> np.ndarray:
        logits, *_ = self.model(dict.fromkeys(self.model.input_names[:1], np.array([ids]))).values()
        if logits.shape != (1, len(ids), self.config.vocab_size):
            message = f"sampling needs logits [batch seq vocab_size], got {type_of(logits)}"
            raise EshkolError("model", message)
        return logits[0]
