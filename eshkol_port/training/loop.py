"""`train`: steps of an optimizer on a model's weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.tensors import dtypes, failures
from eshkol_port import registry
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, StrPath
from eshkol_port.model.staged import Staged
from eshkol_port.protocols import OptimizerSettings
from eshkol_port.training.data import Batch, Examples
from eshkol_port.training.objective import Objective

_BATCH_SIZE = 16
_MEASURED_BATCHES = 4

Weights = dict[str, jax.Array]


@dataclass(frozen=True)
class Training:
    """A trained model, with the loss at each step.

    `loss_before` and `loss_after` are means over the same `measured_examples` of the training data.
    """

    model: Model
    losses: tuple[float, ...]
    loss_before: float
    loss_after: float
    measured_examples: int
    notes: tuple[str, ...]


def train(
    model: Model,
    data: Mapping[str, Any],
    *,
    loss: StrPath,
    optimizer: str = "adam",
    learning_rate: float | None = None,
    steps: int = 100,
    batch_size: int | None = None,
    loss_on: str | None = None,
    seed: int = 0,
    progress: Callable[[int, float], None] | None = None,
) -> Training:
    """Train a copy of `model` on `data`: arrays named as its inputs, and `target`.

    `loss` is a name, or an `.esk` file that defines `(loss output target)`. It is applied to the
    first float output unless `loss_on` names another. `progress` gets each step's number and loss.
    """
    for name, value in {
        "steps": steps,
        "batch size": batch_size,
        "learning rate": learning_rate,
    }.items():
        if value is not None and not 0 < value < math.inf:
            raise EshkolError("usage", f"the {name} must be more than 0, got {value}")
    if not model._trained():
        hint = "declare one in model.esk, with (weight path :role trained)"
        raise EshkolError("weights", "the model has no weight that trains", hint=hint)
    rule = (
        registry.installed().find("optimizer", optimizer).load()(OptimizerSettings(learning_rate))
    )
    with jax.enable_x64(True):
        examples, objective = Examples(model._program.inputs, data), Objective(model, loss, loss_on)
        size = _batch_size(batch_size, objective.fixed_batch, examples.count)
        prepare(
            model._program.inputs, examples.take(np.zeros(objective.fixed_batch or size, int))[0]
        )
        measured = list(
            islice(examples.batches(size, seed), min(_MEASURED_BATCHES, -(-examples.count // size)))
        )
        trainer = _Trainer(model, objective, rule)
        before, losses = trainer.mean_loss(measured), []
        for batch in islice(examples.batches(size, seed), steps):
            losses.append(trainer.step(batch))
            if progress:
                progress(len(losses), losses[-1])
        after, trained = trainer.mean_loss(measured), trainer.result()
        notes = (*objective.notes, *_unchanged(model, trained))
    count = min(examples.count, size * len(measured))
    return Training(trained, tuple(losses), before, after, count, notes)


def _batch_size(asked: int | None, fixed: int | None, examples: int) -> int:
    if fixed in (None, 1):
        return min(asked or _BATCH_SIZE, examples)
    if asked not in (None, fixed):
        hint = "leave out --batch-size, or name that size in the signature of forward"
        raise EshkolError("usage", f"the model takes only batches of {fixed}", hint=hint)
    return fixed


class _Trainer:
    """Weights narrower than float32 are kept in float32, or small updates would round away."""

    def __init__(self, model: Model, objective: Objective, rule: Any) -> None:
        self.model, self.objective, self.rule = model, objective, rule
        trained = model._trained()
        self.dtypes = {path: array.dtype for path, array in trained.items()}
        self.fixed = {path: array for path, array in model._weights.items() if path not in trained}
        self.params = {p: jnp.array(x, dtypes.accumulator(x.dtype)) for p, x in trained.items()}
        self.state = rule.init(self.params)
        self.steps = 0
        self._staged_loss = Staged(self._loss)
        self._staged_step = Staged(self._step, donate=(0, 1))

    def _narrowed(self, params: Weights) -> Weights:
        return {path: array.astype(self.dtypes[path]) for path, array in params.items()}

    def _loss(self, params: Weights, fixed: Weights, batch: Batch) -> jax.Array:
        return self.objective(fixed | self._narrowed(params), *batch)

    def _step(self, params: Weights, state: Any, fixed: Weights, batch: Batch) -> Any:
        (loss, failure), gradients = jax.value_and_grad(
            lambda params: failures.collect(lambda: self._loss(params, fixed, batch)), has_aux=True
        )(params)
        failures.report(failure)
        updates, state = self.rule.update(gradients, state, params)
        return (
            jax.tree.map(lambda x, update: x + update.astype(x.dtype), params, updates),
            state,
            loss,
        )

    def step(self, batch: Batch) -> float:
        self.params, self.state, loss = self._staged_step(
            self.params, self.state, self.fixed, batch
        )
        self._require_finite("the loss", loss)
        self.steps += 1
        return float(loss)

    def mean_loss(self, batches: list[Batch]) -> float:
        loss = np.mean([self._staged_loss(self.params, self.fixed, batch) for batch in batches])
        self._require_finite("the loss", loss)
        return float(loss)

    def result(self) -> Model:
        params = self._narrowed(self.params)
        for path, array in params.items():
            self._require_finite(f"the weight {path}", array)
        model, provenance = self.model.with_params(params), self.model._provenance
        model._provenance = replace(provenance, trained_steps=provenance.trained_steps + self.steps)
        return model

    def _require_finite(self, subject: str, value: Any) -> None:
        if not np.isfinite(value).all():
            raise EshkolError(
                "training",
                f"{subject} is not finite after {counted(self.steps, 'step')}, so training stopped",
                hint="lower --lr" if self.steps else "run the model on the data to see its outputs",
            )


def _unchanged(before: Model, after: Model) -> list[str]:
    old, new = before._trained(), after._trained()
    same = [path for path in old if jnp.array_equal(old[path], new[path])]
    if len(same) == len(old):
        hint = "round, argmax and casts to integers pass no gradient; or else raise --lr"
        raise EshkolError("training", "training changed no weight", hint=hint)
    return [f"training did not change {listing(same)}"] if same else []
