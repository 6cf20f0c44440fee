"""`train`: steps of an optimizer on a model's weights."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port import registry
from eshkol_port.data.examples import Batch, Examples, Reading
from eshkol_port.data.sources import Data
from eshkol_port.files.arrays import bytes_of
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, require_model
from eshkol_port.model.parking import parked
from eshkol_port.protocols import Manifold, OptimizerSettings
from eshkol_port.training.blame import Culprit
from eshkol_port.training.checkpoints import RunFolder
from eshkol_port.training.losses import CONTRASTIVE, NEXT_TOKEN, objective_for
from eshkol_port.training.objective import Objective
from eshkol_port.training.options import Options, read_options
from eshkol_port.training.placement import Placement
from eshkol_port.training.prediction import Prediction
from eshkol_port.training.quantized import advice
from eshkol_port.training.run import Run
from eshkol_port.training.scaling import LossScale, uses_float16
from eshkol_port.training.selection import trained_paths
from eshkol_port.training.stepping import Trainer

_BATCH_SIZE = 16
_MEASURED_BATCHES = 4
_FIXED_OPTIONS = "optimizer", "seed", "shuffle", "accumulate", "precision", "loss_on", "class_axis"


@dataclass(frozen=True)
class Training:
    """A trained model, with the loss at each step.

    `loss_before` and `loss_after` are means over the same `measured_examples` of the training data.
    `validation` has the model's loss and metrics on held-out data, and `history` is the log.
    """

    model: Model
    losses: tuple[float, ...]
    loss_before: float
    loss_after: float
    measured_examples: int
    notes: tuple[str, ...]
    validation: Mapping[str, float]
    history: tuple[Mapping[str, Any], ...]


def train(model: Model, data: Data, **options: Any) -> Training:
    """Train a copy of `model` on `data`: a file, a folder of files, or a dict of arrays.

    The options are the command's, with `learning_rate` for `--lr`. `run_folder` is where the log
    and the checkpoints go. `progress` gets each step's number, the count of steps, and the loss,
    and `on_note` each note as it is made.
    """
    require_model(model)
    chosen = read_options(options)
    is_first = jax.process_index() == 0
    folder = RunFolder(Path(chosen.run_folder), writes=is_first) if chosen.run_folder else None
    with jax.enable_x64(True), folder.claimed() if folder else nullcontext():
        return _train(model, data, chosen, folder)


class _Task(NamedTuple):
    examples: Examples
    batch_size: int
    measured: list[Batch]
    objective: Objective


def _task_for(model: Model, data: Data, options: Options, devices: int) -> _Task:
    examples = Examples(model, data, _reading(options), options.validation, options.seed)
    prediction, count = Prediction(model, options.loss_on), len(examples.training)
    size = _batch_size(options.batch_size, prediction.fixed_batch, count, devices)
    drawn = examples.training.forever(size, options.order_seed)
    measured = examples.alike([*islice(drawn, min(_MEASURED_BATCHES, -(-count // size)))])
    rows = slice(prediction.fixed_batch)
    prepare(
        model._program.inputs, {n: x[rows] if x.ndim else x for n, x in measured[0].inputs.items()}
    )
    objective = objective_for(options, prediction, model._weights, examples, measured[0])
    return _Task(examples, size, measured, objective)


class FirstStep(NamedTuple):
    loss: float
    gradients: Mapping[str, jax.Array]
    culprit: Culprit | None
    notes: tuple[str, ...]


def first_step(model: Model, data: Data, options: Options) -> FirstStep:
    """Return what the first step of a run would find, without taking it."""
    trained = trained_paths(model, options.only, options.freeze)
    examples, size, _, objective = _task_for(model, data, options, 1)
    alone = Placement(None, False)
    trainer = Trainer(model, trained, objective, optax.identity(), None, alone, options)
    drawn = examples.training.forever(size, options.order_seed)
    batches = examples.alike([*islice(drawn, options.accumulate)])
    notes = *objective.prediction.notes, *objective.notes, *examples.notes()
    return FirstStep(*trainer.gradient(batches), notes)


def _run_for(
    model: Model, trained: Sequence[str], data: Data, options: Options, folder: RunFolder | None
) -> Run:
    optimizer = registry.installed().find("optimizer", options.optimizer).load()
    placement = Placement(options.devices, options.shard_weights)
    model._constraints.require_able_to_follow(
        model._weights, {p: model._weights[p] for p in trained}
    )
    hint = "project the stored weight first, or declare a new one"
    model._constraints.require_met(model._weights, "weights", hint)

    examples, size, measured, objective = _task_for(model, data, options, placement.count)
    prediction, count = objective.prediction, len(examples.training)
    steps = options.steps or math.ceil((options.epochs or 1) * count / (size * options.accumulate))
    is_narrow = options.precision == "f16" or uses_float16(model, measured[0].inputs.values())
    rule, scale = optimizer(_settings(model, options, steps)), LossScale() if is_narrow else None
    trainer = Trainer(model, trained, objective, rule, scale, placement, options)
    identity = {"batch size": size, "loss": objective.name, "weights that train": trained}
    identity |= _identity(model, examples, options)
    run = Run(trainer, examples, size, steps, options, identity, folder)
    run.note(*prediction.notes, *objective.notes, *examples.notes())
    run.note(*_left_out(examples, prediction.fixed_batch))
    run.start(measured)
    return run


def _train(model: Model, data: Data, options: Options, folder: RunFolder | None) -> Training:
    trained = trained_paths(model, options.only, options.freeze)
    with parked(model, trained, folder.path if folder and folder.writes else None):
        run = _run_for(model, trained, data, options, folder)
    run.finish()

    (result, validation), trainer = run.result(), run.trainer
    trainer.retire()
    after = trainer.measure(run.measured)["loss"]
    hint = f"{options.optimizer} may not know of manifolds; adam and sgd do"
    model._constraints.require_met(result._weights, "training", hint)
    run.note(*_unchanged(model, result, trained), *model._constraints.notes(result._weights))
    if options.checkpoint_activations and trainer.interpreted:
        run.note(f"no activation was checkpointed, as {trainer.interpreted.message}")
    losses = tuple(x["loss"] for x in run.history)
    seen = min(len(run.examples.training), run.size * len(run.measured))
    return Training(
        result, losses, run.loss_before, after, seen, (*run.notes,), validation, (*run.history,)
    )


def _reading(options: Options) -> Reading:
    return Reading(
        options.tokenizer,
        options.text_column,
        options.target_column,
        options.max_length,
        needs_target=options.loss != NEXT_TOKEN,
        has_partners=options.loss == CONTRASTIVE,
    )


def _settings(model: Model, options: Options, steps: int) -> OptimizerSettings:
    return OptimizerSettings(
        options.learning_rate,
        steps,
        options.schedule,
        options.warmup,
        options.momentum,
        options.weight_decay,
        options.clip_norm,
        partial(_manifolds, model) if model._constraints else None,
    )


def _identity(model: Model, examples: Examples, options: Options) -> dict[str, Any]:
    """Rates and schedules may change when a run is resumed, and so may its devices."""
    digest = hashlib.sha256(repr(sorted(model._sources.items())).encode())
    for path in sorted(model._weights) if options.run_folder else ():
        digest.update(bytes_of(model._weights[path]))
    return {
        "model": digest.hexdigest(),
        "data": examples.digest,
        "validation": len(examples.held_out or ()),
        **{name.replace("_", " "): getattr(options, name) for name in _FIXED_OPTIONS},
    }


def _manifolds(model: Model, params: Mapping[str, jax.Array]) -> dict[str, Manifold]:
    stored = {path: array.astype(model._weights[path].dtype) for path, array in params.items()}
    found = model._constraints.manifolds(model._weights | stored)
    return {path: manifold for path, manifold in found.items() if path in params}


def _batch_size(asked: int | None, fixed: int | None, examples: int, devices: int) -> int:
    if fixed not in (None, 1) and asked not in (None, fixed):
        hint = "leave out --batch-size, or name that size in the signature of forward"
        raise EshkolError("usage", f"the model takes only batches of {fixed}", hint=hint)
    size = min(asked or _BATCH_SIZE, examples) if fixed in (None, 1) else fixed
    if size % devices:
        message = f"a batch of {size} cannot be shared among {devices} devices"
        raise EshkolError("usage", message, hint="make --batch-size a multiple of --devices")
    return size


def _left_out(examples: Examples, fixed_batch: int | None) -> Iterator[str]:
    held, size = len(examples.held_out or ()), fixed_batch or 1
    if 0 < held < size:
        message = f"the model takes only batches of {size}, but {held} examples are held out"
        raise EshkolError("usage", message, hint="give --validation more")
    if held % size:
        yield f"validation leaves out {counted(held % size, 'example')}, which fill no batch"


def _unchanged(before: Model, after: Model, trained: Sequence[str]) -> Iterator[str]:
    same = [p for p in trained if np.array_equal(before._weights[p], after._weights[p])]
    if len(same) == len(trained):
        hint = "round, argmax and casts to integers pass no gradient; or else raise --lr"
        raise EshkolError("training", "training changed no weight", hint=advice(before) or hint)
    yield from filter(None, [advice(before), same and f"training did not change {listing(same)}"])
