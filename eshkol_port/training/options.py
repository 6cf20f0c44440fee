"""The options of `train`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any

from eshkol_lang.errors import EshkolError, did_you_mean
from eshkol_port._arguments import finite_number, require, texts, whole_number
from eshkol_port.data.sources import Data
from eshkol_port.model.model import StrPath

PRECISIONS = "f32", "bf16", "f16"

_COUNTS = {
    "steps": ("the steps", 1),
    "warmup": ("the warm-up", 0),
    "batch_size": ("the batch size", 1),
    "accumulate": ("the batches to accumulate", 1),
    "class_axis": ("the class axis", None),
    "seed": ("the seed", 0),
    "max_length": ("the greatest length", 2),
    "eval_every": ("the steps between validations", 1),
    "patience": ("the patience", 1),
    "save_every": ("the steps between checkpoints", 1),
    "devices": ("the count of devices", 1),
}
_POSITIVE = "more than 0", lambda x: x > 0
_AMOUNTS: dict[str, tuple[str, str, Callable[[float], bool]]] = {
    "epochs": ("the epochs", *_POSITIVE),
    "learning_rate": ("the learning rate", *_POSITIVE),
    "momentum": ("the momentum", "from 0 to just below 1", lambda x: 0 <= x < 1),
    "weight_decay": ("the weight decay", "0 or more", lambda x: x >= 0),
    "clip_norm": ("the norm to clip to", *_POSITIVE),
}
_LISTS = "freeze", "only", "text_column", "target_column"
_SWITCHES = "shuffle", "checkpoint_activations", "shard_weights", "resume", "force"


@dataclass(frozen=True)
class Options:
    loss: Any = None
    loss_on: str | None = None
    class_axis: int | None = None

    tokenizer: StrPath | None = None
    text_column: Sequence[str] = ()
    target_column: Sequence[str] = ()
    max_length: int | None = None
    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0

    optimizer: str = "adam"
    learning_rate: float | None = None
    steps: int | None = None
    epochs: float | None = None
    schedule: str = "constant"
    warmup: int = 0
    momentum: float | None = None
    weight_decay: float | None = None
    clip_norm: float | None = None
    accumulate: int = 1
    freeze: Sequence[str] = ()
    only: Sequence[str] = ()

    validation: float | Data | None = None
    eval_every: int | None = None
    patience: int | None = None

    precision: str = "f32"
    checkpoint_activations: bool = False
    devices: int | None = None
    shard_weights: bool = False

    run_folder: StrPath | None = None
    save_every: int | None = None
    resume: bool = False
    force: bool = False
    progress: Callable[[int, int, float], None] | None = None
    on_note: Callable[[str], None] | None = None

    @property
    def order_seed(self) -> int | None:
        return self.seed if self.shuffle else None


def read_options(given: Mapping[str, Any]) -> Options:
    """None stands for an option's default."""
    known = [each.name for each in fields(Options)]
    if unknown := [name for name in given if name not in known]:
        hint = did_you_mean(unknown[0], known)
        raise EshkolError("usage", f"train has no option {unknown[0]}", hint=hint)
    options = Options(**{name: _read(name, x) for name, x in given.items() if x is not None})
    if isinstance(share := options.validation, Real):
        require(0 < float(share) < 1, "the share to validate on", "between 0 and 1", share)
    require(options.precision in PRECISIONS, "the precision", "f32, bf16 or f16", options.precision)
    require(len(options.text_column) < 3, "the text columns", "one or two", options.text_column)
    for name, needed in (
        *((each, "validation") for each in ("eval_every", "patience")),
        *((each, "run_folder") for each in ("save_every", "resume")),
        ("text_column", "tokenizer"),
    ):
        if getattr(options, name) and getattr(options, needed) is None:
            raise EshkolError("usage", f"the option {_shown(name)} needs {_shown(needed)} too")
    if options.steps and options.epochs:
        raise EshkolError("usage", "give the steps or the epochs, and not both")
    return options if options.epochs else replace(options, steps=options.steps or 100)


def _shown(name: str) -> str:
    return name.replace("_", "-")


def _read(name: str, value: Any) -> Any:
    if name in _COUNTS:
        return whole_number(_COUNTS[name][0], value, _COUNTS[name][1])
    if name in _AMOUNTS:
        subject, wanted, holds = _AMOUNTS[name]
        require(holds(value := finite_number(subject, value)), subject, wanted, value)
    elif name in _SWITCHES:
        require(isinstance(value, bool), _shown(name), "true or false", value)
    elif name in ("progress", "on_note"):
        require(callable(value), _shown(name), "a function", value)
    elif name in ("tokenizer", "run_folder"):
        require(isinstance(value, str | os.PathLike), f"the {_shown(name)}", "a path", value)
    return texts(_shown(name), value) if name in _LISTS else value
