"""What validation reports besides the loss. Each is a mean over one batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from eshkol_port.data.table import IGNORED

Metrics = Callable[[Any, Any], dict[str, Any]]


def none(scores: Any, target: Any) -> dict[str, Any]:
    return {}


def of_regression(scores: Any, target: Any) -> dict[str, Any]:
    return {"mae": jnp.mean(jnp.abs(scores - target.reshape(scores.shape)))}


def of_classes(axis: int) -> Metrics:
    def accuracy(scores: Any, target: Any) -> dict[str, Any]:
        labels = target.argmax(axis) if target.ndim == scores.ndim else target
        return {"accuracy": jnp.mean(scores.argmax(axis) == labels, dtype=float)}

    return accuracy


def of_logits(scores: Any, target: Any) -> dict[str, Any]:
    return {"accuracy": jnp.mean((scores > 0) == (target.reshape(scores.shape) > 0.5), dtype=float)}


def of_tokens(scores: Any, target: Any) -> dict[str, Any]:
    return {"accuracy": (scores.argmax(-1) == target).sum() / jnp.maximum(1, token_count(target))}


def of_next_tokens(scores: Any, target: Any) -> dict[str, Any]:
    return of_tokens(scores[:, :-1], target[:, 1:])


def token_count(target: Any) -> Any:
    return (target != IGNORED).sum()
