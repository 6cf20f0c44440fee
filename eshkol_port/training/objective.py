"""What training minimises: a loss, in Eshkol, of one of the model's outputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from eshkol_lang.data import Keyword, Tensor
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.modules import exports
from eshkol_lang.evaluator.procedures import Closure, is_number
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file
from eshkol_lang.places import TraceStopped
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import operand
from eshkol_port import registry
from eshkol_port.model.model import StrPath
from eshkol_port.model.staged import Staged
from eshkol_port.training.classes import find_class_axis, sums_to_one
from eshkol_port.training.prediction import Arrays, Prediction

CROSS_ENTROPY = "cross-entropy"


@dataclass(frozen=True)
class Objective:
    """`loss` is called with what `scores` gives, the target, and then `options`."""

    scores: Callable[[Arrays, Arrays], Any]
    loss: Procedure
    options: Sequence[Any] = ()
    notes: Sequence[str] = ()

    def __call__(self, weights: Arrays, inputs: Arrays, target: Any) -> Any:
        scores = self.scores(weights, inputs)
        if scores is None:
            message = "the model ends in softmax for some batches, but not for others"
            raise EshkolError("model", message, hint="make forward return the logits")
        # From here on a fault is the loss's or the target's, and not the model's last form's.
        span = self.loss.code.span if isinstance(self.loss, Closure) else None
        site.span = span = None if span and span.source.library else span
        loss = machine.call(self.loss, Tensor(scores), Tensor(target), *self.options)
        array = (
            as_array(operand(loss), dtypes.F64) if is_number(loss) else getattr(loss, "array", None)
        )
        if array is None or array.size != 1 or not dtypes.is_float(array.dtype):
            message = f"a loss must be one float, got {mention(loss)}"
            raise EshkolError("loss", message, span=span, hint="reduce it with mean")
        return jnp.reshape(array, ()).astype(dtypes.accumulator(array.dtype))


def find_loss(loss: StrPath) -> Procedure:
    if isinstance(loss, os.PathLike) or loss.lower().endswith(".esk"):
        return _from_file(Path(loss))
    return _builtin(registry.installed().find("loss", loss).target)


def cross_entropy(
    prediction: Prediction, weights: Arrays, inputs: Arrays, target: np.ndarray, axis: int | None
) -> Objective:
    """Suit the loss to what the model gives for one batch of `inputs`, and to all of `target`."""
    output = np.asarray(Staged(prediction)(weights, inputs), float)
    found = find_class_axis(output, target, axis, prediction.graph, str(prediction.name))
    options = Keyword("axis"), found
    notes = []
    if axis is None and output.ndim > 2:
        notes.append(f"the classes are taken to lie along axis {found}; see --class-axis")
    is_normalised = sums_to_one(output, found).all()
    if ((output >= 0) & (output <= 1)).all() and _ends_in_softmax(prediction, weights, inputs):
        if not is_normalised:
            raise EshkolError(
                "loss",
                f"the model ends in softmax, but its output does not sum to 1 along axis {found},"
                " where the classes lie",
                hint="make forward return the logits, or write the loss in a file",
            )
        notes.append("the model ends in softmax, so the loss is taken from its logits")
        return Objective(prediction.logarithm, _losses("negative-log-likelihood"), options, notes)
    if is_normalised:
        notes.append("the output holds probabilities, so the loss does not apply softmax")
        return Objective(prediction, _losses("probability-cross-entropy"), options, notes)
    return Objective(prediction, _losses(CROSS_ENTROPY), options, notes)


def _ends_in_softmax(prediction: Prediction, weights: Arrays, inputs: Arrays) -> bool:
    with suppress(TraceStopped):  # Some source, such as `gradient`, runs under no other handler.
        return Staged(prediction.logarithm)(weights, inputs) is not None
    return False


def _losses(name: str) -> Procedure:
    return _builtin(f"eshkol/losses:{name}")


def _builtin(target: str) -> Procedure:
    module, _, name = target.partition(":")
    return Interpreter(registry.installed()).evaluate(f"(require {module}) {name}")


def _from_file(path: Path) -> Procedure:
    """The file is the user's own, so it has every permission."""
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    loss = getattr(exports(interpreter.load(read_file(path))).get("loss"), "value", None)
    if not isinstance(loss, Procedure):
        raise EshkolError(
            "loss", f"{path} defines no loss", hint="define (loss output target) in it"
        )
    return loss
