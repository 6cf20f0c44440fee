"""The state of a run, and the compiled step that advances it."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import places
from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.library import random
from eshkol_lang.ops import sampling
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.transforms import modes
from eshkol_lang.transforms.precision import computing_in
from eshkol_port.data.examples import Batch
from eshkol_port.model.model import Model
from eshkol_port.model.staged import Staged
from eshkol_port.training.blame import Culprit, culprit_in
from eshkol_port.training.objective import Objective
from eshkol_port.training.options import Options
from eshkol_port.training.placement import Placement
from eshkol_port.training.recomputing import recomputed
from eshkol_port.training.scaling import LossScale

Weights = dict[str, Any]

_SMALL = 2**18


class NotFinite(EshkolError):
    """The step that found this has changed nothing."""


class _Part(NamedTuple):
    """A batch, with its share of its step's loss, the factor of the loss, and its own number."""

    batch: Batch
    share: float
    factor: float | None
    number: int


def _own(array: Any, dtype: Any = None) -> jax.Array:
    """Return a copy that a step may overwrite. Unlike `jnp.array`, this compiles nothing."""
    return jax.device_put(jax.device_put(np.asarray(array, dtype)), may_alias=False)


def _length(arrays: Sequence[jax.Array]) -> jax.Array:
    """The squares of small arrays of one shape are added first, which leaves less to compile."""
    groups = defaultdict(list)
    for position, x in enumerate(arrays):
        groups[x.shape if x.size <= _SMALL else position].append(x * x)
    return jnp.sqrt(sum(jnp.sum(reduce(jnp.add, squares)) for squares in groups.values()))


class Trainer:
    """Weights narrower than float32 are kept in float32, or small updates would round away."""

    def __init__(
        self,
        model: Model,
        trained: Sequence[str],
        objective: Objective,
        rule: Any,
        scale: LossScale | None,
        placement: Placement,
        options: Options,
    ) -> None:
        self.model, self.objective, self.rule = model, objective, rule
        self.scale: LossScale | None = scale
        self.placement, self.options = placement, options
        self.dtypes = {path: model._weights[path].dtype for path in trained}
        self._untrained = {p: x for p, x in model._weights.items() if p not in self.dtypes}
        self.fixed = placement.weights(self._untrained)
        self.key = random.key_of(options.seed % 2**64)
        self._spare: Weights | None = None
        self.reset()
        self._staged_measures = Staged(self._measures)
        self._staged_sum = Staged(self._sum, donate=(3, 4))
        self._staged_update = Staged(self._updated, donate=(0, 1))

    def reset(self) -> None:
        weights, placement = self.model._weights, self.placement
        wide = {p: _own(weights[p], dtypes.accumulator(t)) for p, t in self.dtypes.items()}
        self.params, self.steps = placement.weights(wide), 0
        self.state = jax.jit(lambda params: placement.kept(self.rule.init(params)))(self.params)
        self.scale = self.scale and LossScale()

    @property
    def interpreted(self) -> places.TraceStopped | None:
        return self._staged_sum.stopped

    def _narrowed(self, params: Weights) -> Weights:
        return {path: array.astype(self.dtypes[path]) for path, array in params.items()}

    def _storable(self, params: Weights, fixed: Weights) -> Weights:
        if all(array.dtype == self.dtypes[path] for path, array in params.items()):
            return params
        return self.model._constraints.storable(fixed | self._narrowed(params), params)

    def _measures(self, params: Weights, fixed: Weights, batch: Batch) -> dict[str, Any]:
        return self.objective.measures(fixed | self._narrowed(params), *batch)

    @contextmanager
    def _training(self, number: Any) -> Iterator[None]:
        with (
            modes.differentiating("reverse"),
            modes.differentiating("training"),
            random.generating(sampling.fold_in(self.key, number)),
        ):
            yield

    def _loss(self, params: Weights, fixed: Weights, batch: Batch) -> Any:
        weights, precision = fixed | self._narrowed(params), self.options.precision
        with nullcontext() if precision == "f32" else computing_in(dtypes.BY_NAME[precision]):
            scores = self.objective.scores_of(weights, batch.inputs)
        return self.objective.loss_of(scores, batch.target)

    def _sum(self, params: Weights, fixed: Weights, part: _Part, earlier: Any, _: Any) -> Any:
        """Return the loss and the gradients of a step so far, and the length of those.

        The last argument is an earlier step's gradients, whose memory these take.
        """

        def loss_of(params: Weights) -> Any:
            with self._training(part.number):
                return failures.collect(lambda: self._loss(params, fixed, part.batch) * part.share)

        def scaled(params: Weights) -> Any:
            is_cut = self.options.checkpoint_activations and places.is_staging()
            loss, failure = recomputed(loss_of, params) if is_cut else loss_of(params)
            return loss if part.factor is None else loss * part.factor, (loss, failure)

        gradients, (loss, failure) = jax.grad(scaled, has_aux=True)(params)
        failures.report(failure)
        if part.factor is not None:
            gradients = {path: each / part.factor for path, each in gradients.items()}
        if earlier is not None:
            loss, gradients = jax.tree.map(jnp.add, earlier[:2], (loss, gradients))
        return loss, self.placement.kept(gradients), _length([*gradients.values()])

    def _updated(self, params: Weights, state: Any, fixed: Weights, gradients: Weights) -> Any:
        """It is compiled apart, so that it works in place, and once for batches of all shapes."""
        updates, after = self.rule.update(gradients, state, params)
        moved = {path: x + updates[path].astype(x.dtype) for path, x in params.items()}
        return self.placement.kept((self._storable(moved, fixed), after))

    def step(self, batches: Sequence[Batch]) -> tuple[float, float]:
        """Take one step on the batches together. Return their loss, and its gradient's length.

        A step whose loss or gradient is not finite is not taken.
        """
        while True:
            total = self._total(parts := self._parts(batches))
            loss, self._spare, length = float(total[0]), total[1], float(total[2])
            if np.isfinite(loss) and np.isfinite(length):
                break
            if not (np.isfinite(loss) and self.scale and self.scale.shrink()):
                subject = "a gradient" if np.isfinite(loss) else "the loss"
                raise self._not_finite(
                    subject, zip(batches, (x.number for x in parts), strict=True)
                )
        self.params, self.state = self._staged_update(self.params, self.state, self.fixed, total[1])
        if self.scale:
            self.scale.count_step()
        self.steps += 1
        return loss, length

    def gradient(self, batches: Sequence[Batch]) -> tuple[float, Weights, Culprit | None]:
        """Return the loss and the gradients of a step, and the op that made them not finite."""
        loss, gradients, length = self._total(parts := self._parts(batches))
        numbered = zip(batches, (x.number for x in parts), strict=True)
        return float(loss), gradients, self._culprit(() if np.isfinite(loss + length) else numbered)

    def _total(self, parts: Sequence[_Part]) -> Any:
        if (spare := self._spare) is None:
            zeros = {path: _own(np.zeros(x.shape, x.dtype)) for path, x in self.params.items()}
            spare = self.placement.weights(zeros)
        total = self._spare = None
        for part in parts:
            total, spare = self._staged_sum(self.params, self.fixed, part, total, spare), None
        return total

    def retire(self) -> None:
        """Free all that only further steps would need."""
        self.state = self._spare = None

    def _parts(self, batches: Sequence[Batch]) -> list[_Part]:
        counts = [self.objective.count(batch.target) for batch in batches]
        factor, start = self.scale.factor if self.scale else None, self.steps * len(batches)
        return [
            _Part(self.placement.batch(batch), count / (sum(counts) or 1), factor, start + n)
            for n, (batch, count) in enumerate(zip(batches, counts, strict=True))
        ]

    def measure(self, batches: Iterable[Batch]) -> dict[str, float]:
        """Return the mean loss and metrics, without dropout and in the model's own precision."""
        totals, total = dict[str, float](), 0
        for batch in batches:
            found = self._staged_measures(self.params, self.fixed, self.placement.batch(batch))
            if not np.isfinite(float(found["loss"])):
                raise self._not_finite("the loss", [(batch, None)])
            total += (count := self.objective.count(batch.target))
            totals = {name: totals.get(name, 0) + count * float(x) for name, x in found.items()}
        return {name: each / (total or 1) for name, each in totals.items()}

    def snapshot(self) -> tuple[Weights, list[Any]]:
        """Return the weights that train and the optimizer's state, until the next step."""
        return self.placement.gathered((self.params, jax.tree.leaves(self.state)))

    def restore(self, params: Weights, state: Sequence[Any]) -> None:
        tree = params, jax.tree.unflatten(jax.tree.structure(self.state), state)
        self.params, self.state = self.placement.weights(jax.tree.map(_own, tree))

    def result(self, params: Weights, steps: int, metadata: Mapping[str, str]) -> Model:
        """Return the model that has the weights of a snapshot."""
        stored = self._narrowed(self._storable(params, self._untrained))
        for path, array in stored.items():
            if not np.isfinite(array).all():
                raise self._not_finite(f"the weight {path}", ())
        model, before = copy.copy(self.model), self.model._provenance
        model._weights = model._weights | jax.device_put(stored)
        model._provenance = replace(
            before,
            trained_steps=before.trained_steps + steps,
            metadata={**before.metadata, **metadata},
        )
        return model

    def _culprit(self, batches: Iterable[tuple[Batch, int | None]]) -> Culprit | None:
        params = jax.tree.map(jnp.asarray, self.placement.gathered(self.params))

        def loss_of(batch: Batch, number: int | None) -> Any:
            if number is None:
                return self._measures(params, self._untrained, batch)["loss"]
            with self._training(number):
                return self._loss(params, self._untrained, batch)

        found = (culprit_in(partial(loss_of, *each), [*params.values()]) for each in batches)
        return next(filter(None, found), None)

    def _not_finite(self, subject: str, batches: Iterable[tuple[Batch, int | None]]) -> NotFinite:
        culprit = self._culprit(batches)
        message = (
            f"{subject} is not finite after {counted(self.steps, 'step')}, so training stopped"
        )
        return NotFinite(
            "training",
            f"{message}: first, {culprit.description}" if culprit else message,
            span=culprit and culprit.span,
            hint="lower --lr" if self.steps else "run the model on the data to see its outputs",
        )
