"""What training minimises: a loss, in Eshkol, of one of the model's outputs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from eshkol_lang import ops
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Closure, is_number
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Call, as_array, observing
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.training import metrics
from eshkol_port.training.prediction import Arrays, Prediction

_COMPARING = ops.subtract, ops.multiply, ops.divide, ops.equal


@dataclass(frozen=True)
class Objective:
    """`loss` is called with the scores, the target, and then `options`.

    The scores are the prediction's, unless `scores` gives others. `count` is how many things the
    loss of a batch with that target is a mean of.
    """

    name: str
    prediction: Prediction
    loss: Procedure
    metrics: metrics.Metrics = metrics.none
    scores: Callable[[Arrays, Arrays], Any] | None = None
    options: Sequence[Any] = ()
    notes: Sequence[str] = ()
    count: Callable[[Any], int] = len

    def measures(self, weights: Arrays, inputs: Arrays, target: Any) -> dict[str, Any]:
        loss = self.loss_of(scores := self.scores_of(weights, inputs), target)
        return {**self.metrics(scores, target), "loss": loss}

    def takes(self, size: int) -> bool:
        return self.prediction.fixed_batch in (None, 1, size)

    def scores_of(self, weights: Arrays, inputs: Arrays) -> Any:
        if (scores := (self.scores or self.prediction)(weights, inputs)) is None:
            message = "the model ends in probabilities for some batches, but not for others"
            raise EshkolError("model", message, hint="make forward return the logits")
        return scores

    def loss_of(self, scores: Any, target: Any) -> Any:
        # From here on a fault is the loss's or the target's, and not the model's last form's.
        span = self.loss.code.span if isinstance(self.loss, Closure) else None
        site.span = None if span and span.source.library else span
        is_column = scores.shape == (*target.shape, 1) and target.size > 1
        with observing(partial(_refuse_crossing, scores.shape)) if is_column else nullcontext():
            loss = machine.call(self.loss, Tensor(scores), Tensor(target), *self.options)
        return one_float("a loss", loss, span)


def _refuse_crossing(column: tuple[int, ...], call: Call, _: Any) -> None:
    if call.op in _COMPARING and {x.shape for _, x in call.tensors()} == {column, column[:-1]}:
        shapes = f"{show_shape(column)} with {show_shape(column[:-1])}"
        message = f"{call.op.name} broadcasts {shapes}, which pairs each example with every other"
        hint = "reshape the target as the output; if pairs are meant, unsqueeze it at axis 0"
        raise EshkolError("loss", message, span=site.span, hint=hint)


def one_float(subject: str, value: Any, span: Any) -> Any:
    array = (
        as_array(operand(value), dtypes.F64) if is_number(value) else getattr(value, "array", None)
    )
    if array is None or array.size != 1 or not dtypes.is_float(array.dtype):
        span = None if span and span.source.library else span
        message = f"{subject} must be one float, got {mention(value)}"
        raise EshkolError("loss", message, span=span, hint="reduce it with mean")
    return ops.cast(ops.reshape(array, []), dtypes.accumulator(array.dtype))
