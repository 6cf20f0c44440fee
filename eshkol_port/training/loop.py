"""`train`: steps of an optimizer on a model's weights."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.library import random
from eshkol_lang.ops import sampling
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.transforms import modes
from eshkol_port import registry
from eshkol_port._arguments import finite_number, require, whole_number
from eshkol_port.model.inputs import prepare
from eshkol_port.model.model import Model, StrPath, require_model
from eshkol_port.model.staged import Staged
from eshkol_port.protocols import Manifold, OptimizerSettings
from eshkol_port.training.data import Batch, Examples
from eshkol_port.training.objective import CROSS_ENTROPY, Objective, cross_entropy, find_loss
from eshkol_port.training.prediction import Prediction
from eshkol_port.training.quantized import advice
from eshkol_port.training.scaling import LossScale, uses_float16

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
    schedule: str = "constant",
    warmup: int = 0,
    momentum: float | None = None,
    weight_decay: float | None = None,
    clip_norm: float | None = None,
    batch_size: int | None = None,
    loss_on: str | None = None,
    class_axis: int | None = None,
    seed: int = 0,
    progress: Callable[[int, float], None] | None = None,
) -> Training:
    """Train a copy of `model` on `data`: arrays named as its inputs, and `target`.

    `loss` is a name, or an `.esk` file that defines `(loss output target)`. It is applied to the
    first float output unless `loss_on` names another. `class_axis` is for cross-entropy, where the
    data leave it open. `progress` gets each step's number and loss.
    """
    require_model(model)
    require(isinstance(data, Mapping), "the data", "a dict of arrays", data)
    require(isinstance(loss, str | os.PathLike), "the loss", "a name or an .esk file", loss)
    steps, seed = whole_number("the steps", steps, least=1), whole_number("the seed", seed, least=0)
    if batch_size is not None:
        batch_size = whole_number("the batch size", batch_size, least=1)
    settings = OptimizerSettings(
        _within("the learning rate", learning_rate, "more than 0", lambda x: x > 0),
        steps,
        schedule,
        whole_number("the warm-up", warmup, least=0),
        _within("the momentum", momentum, "from 0 to just below 1", lambda x: 0 <= x < 1),
        _within("the weight decay", weight_decay, "0 or more", lambda x: x >= 0),
        _within("the norm to clip to", clip_norm, "more than 0", lambda x: x > 0),
        partial(_manifolds, model) if model._constraints else None,
    )
    if class_axis is not None:
        class_axis = whole_number("the class axis", class_axis)
        require(loss == CROSS_ENTROPY, "with a class axis, the loss", CROSS_ENTROPY, loss)
    if not model._trained():
        hint = "declare one in model.esk, with (weight path :role trained)"
        raise EshkolError(
            "weights", "the model has no weight that trains", hint=advice(model) or hint
        )
    rule = registry.installed().find("optimizer", optimizer).load()(settings)
    with jax.enable_x64(True):
        model._constraints.require_able_to_follow(model._weights, model._trained())
        hint = "project the stored weight first, or declare a new one"
        model._constraints.require_met(model._weights, "weights", hint)
        examples, prediction = Examples(model._program.inputs, data), Prediction(model, loss_on)
        size = _batch_size(batch_size, prediction.fixed_batch, examples.count)
        prepare(
            model._program.inputs, examples.take(np.zeros(prediction.fixed_batch or size, int))[0]
        )
        measured = list(
            islice(examples.batches(size, seed), min(_MEASURED_BATCHES, -(-examples.count // size)))
        )
        if loss == CROSS_ENTROPY:
            inputs, target = measured[0][0], examples.target
            objective = cross_entropy(prediction, model._weights, inputs, target, class_axis)
        else:
            objective = Objective(prediction, find_loss(loss))
        scale = LossScale() if uses_float16(model, examples.inputs.values()) else None
        trainer = _Trainer(model, objective, rule, scale, seed)
        before, losses = trainer.mean_loss(measured), []
        for batch in islice(examples.batches(size, seed), steps):
            losses.append(trainer.step(batch))
            if progress:
                progress(len(losses), losses[-1])
        after, trained = trainer.mean_loss(measured), trainer.result()
        hint = f"{optimizer} may not know of manifolds; adam and sgd do"
        model._constraints.require_met(trained._weights, "training", hint)
        notes = (*prediction.notes, *objective.notes, *_unchanged(model, trained))
        notes += (*model._constraints.notes(trained._weights),)
    count = min(examples.count, size * len(measured))
    return Training(trained, tuple(losses), before, after, count, notes)


def _within(name: str, value: Any, wanted: str, holds: Callable[[float], bool]) -> float | None:
    if value is not None:
        value = finite_number(name, value)
        require(holds(value), name, wanted, value)
    return value


def _manifolds(model: Model, params: Mapping[str, jax.Array]) -> dict[str, Manifold]:
    stored = {path: array.astype(model._weights[path].dtype) for path, array in params.items()}
    found = model._constraints.manifolds(model._weights | stored)
    return {path: manifold for path, manifold in found.items() if path in params}


def _batch_size(asked: int | None, fixed: int | None, examples: int) -> int:
    if fixed in (None, 1):
        return min(asked or _BATCH_SIZE, examples)
    if asked not in (None, fixed):
        hint = "leave out --batch-size, or name that size in the signature of forward"
        raise EshkolError("usage", f"the model takes only batches of {fixed}", hint=hint)
    return fixed


class _Trainer:
    """Weights narrower than float32 are kept in float32, or small updates would round away."""

    def __init__(
        self, model: Model, objective: Objective, rule: Any, scale: LossScale | None, seed: int
    ) -> None:
        self.model, self.objective, self.rule, self.scale = model, objective, rule, scale
        trained = model._trained()
        self.dtypes = {path: array.dtype for path, array in trained.items()}
        self.fixed = {path: array for path, array in model._weights.items() if path not in trained}
        self.params = {p: jnp.array(x, dtypes.accumulator(x.dtype)) for p, x in trained.items()}
        self.state = rule.init(self.params)
        self.steps, self.key = 0, random.key_of(seed % 2**64)
        self._staged_loss = Staged(self._loss)
        self._staged_step = Staged(self._step, donate=(0, 1))

    def _narrowed(self, params: Weights) -> Weights:
        return {path: array.astype(self.dtypes[path]) for path, array in params.items()}

    def _storable(self, params: Weights) -> Weights:
        if all(array.dtype == self.dtypes[path] for path, array in params.items()):
            return params
        return self.model._constraints.storable(self.fixed | self._narrowed(params), params)

    def _loss(self, params: Weights, fixed: Weights, batch: Batch) -> jax.Array:
        return self.objective(fixed | self._narrowed(params), *batch)

    def _step(
        self, params: Weights, state: Any, fixed: Weights, batch: Batch, factor: Any, step: Any
    ) -> tuple[Weights, Any, jax.Array, Any]:
        """With a `factor` for the loss, a step whose gradients overflow is not taken."""

        def scaled_loss(params: Weights) -> tuple[jax.Array, Any]:
            with random.generating(sampling.fold_in(self.key, step)):
                loss, failure = failures.collect(lambda: self._loss(params, fixed, batch))
            return loss if factor is None else loss * factor, (loss, failure)

        with modes.differentiating("reverse"), modes.differentiating("training"):
            gradients, (loss, failure) = jax.grad(scaled_loss, has_aux=True)(params)
        failures.report(failure)
        if factor is None:
            return *self._updated(params, state, gradients), loss, True
        taken = jnp.stack([jnp.isfinite(each).all() for each in gradients.values()]).all()
        moved = self._updated(params, state, {path: g / factor for path, g in gradients.items()})
        params, state = jax.tree.map(partial(jnp.where, taken), moved, (params, state))
        return params, state, loss, taken

    def _updated(self, params: Weights, state: Any, gradients: Weights) -> tuple[Weights, Any]:
        updates, state = self.rule.update(gradients, state, params)
        moved = {path: x + updates[path].astype(x.dtype) for path, x in params.items()}
        return self._storable(moved), state

    def step(self, batch: Batch) -> float:
        while True:
            factor = self.scale and self.scale.factor
            self.params, self.state, loss, taken = self._staged_step(
                self.params, self.state, self.fixed, batch, factor, self.steps
            )
            self._require_finite("the loss", loss)
            if taken:
                break
            if not (self.scale and self.scale.shrink()):
                raise self._not_finite("a gradient")
        if self.scale:
            self.scale.count_step()
        self.steps += 1
        return float(loss)

    def mean_loss(self, batches: list[Batch]) -> float:
        loss = np.mean([self._staged_loss(self.params, self.fixed, batch) for batch in batches])
        self._require_finite("the loss", loss)
        return float(loss)

    def result(self) -> Model:
        params = self._narrowed(self._storable(self.params))
        for path, array in params.items():
            self._require_finite(f"the weight {path}", array)
        model, provenance = self.model.with_params(params), self.model._provenance
        model._provenance = replace(provenance, trained_steps=provenance.trained_steps + self.steps)
        return model

    def _require_finite(self, subject: str, value: Any) -> None:
        if not np.isfinite(value).all():
            raise self._not_finite(subject)

    def _not_finite(self, subject: str) -> EshkolError:
        return EshkolError(
            "training",
            f"{subject} is not finite after {counted(self.steps, 'step')}, so training stopped",
            hint="lower --lr" if self.steps else "run the model on the data to see its outputs",
        )


def _unchanged(before: Model, after: Model) -> list[str]:
    old, new = before._trained(), after._trained()
    same = [path for path in old if jnp.array_equal(old[path], new[path])]
    if len(same) == len(old):
        hint = "round, argmax and casts to integers pass no gradient; or else raise --lr"
        raise EshkolError("training", "training changed no weight", hint=advice(before) or hint)
    notes = [advice(before), f"training did not change {listing(same)}" if same else None]
    return list(filter(None, notes))
