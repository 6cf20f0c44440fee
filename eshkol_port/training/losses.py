"""Suiting a loss to a model and its examples, each of whose targets is checked first."""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.data import Keyword, Record, Tensor
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.modules import exports
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file
from eshkol_lang.places import TraceStopped
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port._arguments import require
from eshkol_port.data.examples import Batch, Examples
from eshkol_port.data.table import IGNORED, PARTNER, TARGET, Table, elements_of, is_ragged, refusal
from eshkol_port.model.staged import Staged
from eshkol_port.training import metrics
from eshkol_port.training.classes import check_classes, find_class_axis, label_refusal, sums_to_one
from eshkol_port.training.objective import Objective, one_float
from eshkol_port.training.options import Options
from eshkol_port.training.prediction import Arrays, Prediction

BINARY, CONTRASTIVE, CROSS_ENTROPY, NEXT_TOKEN = (
    "binary",
    "contrastive",
    "cross-entropy",
    "next-token",
)


@dataclass(frozen=True)
class _Task:
    prediction: Prediction
    weights: Arrays
    examples: Examples
    batch: Batch
    class_axis: int | None

    @cached_property
    def output(self) -> np.ndarray:
        output = np.asarray(Staged(self.prediction)(self.weights, self.batch.inputs))
        return output.astype(dtypes.accumulator(output.dtype), copy=False)

    def scores_before(self, last: Any) -> Callable[[Arrays, Arrays], Any] | None:
        """Return what gives logarithms or logits for the output, if the op `last` makes it."""
        scores = self.prediction.before(last)
        # Some source, such as `gradient`, runs under no other handler.
        with suppress(TraceStopped):
            return scores if Staged(scores)(self.weights, self.batch.inputs) is not None else None
        return None


def objective_for(
    options: Options, prediction: Prediction, weights: Arrays, examples: Examples, batch: Batch
) -> Objective:
    task = _Task(prediction, weights, examples, batch, options.class_axis)
    loss = options.loss or _evident(task)
    require(
        isinstance(loss, str | os.PathLike | Procedure), "the loss", "a name or an .esk file", loss
    )
    if options.class_axis is not None:
        require(loss == CROSS_ENTROPY, "with a class axis, the loss", CROSS_ENTROPY, loss)
    _require_suitable(examples, loss)
    if isinstance(loss, Procedure):
        return Objective(loss.name, prediction, loss)
    if isinstance(loss, os.PathLike) or loss.lower().endswith(".esk"):
        return _from_file(Path(loss), prediction)
    plain = Objective(loss, prediction, _builtin(registry.installed().find("loss", loss).target))
    suited = _SUITING[loss](plain, task) if loss in _SUITING else plain
    chosen = () if options.loss else (f"the loss is {loss}; see --loss",)
    return replace(suited, notes=(*chosen, *suited.notes))


def _evident(task: _Task) -> str:
    table, ids = task.examples.training.table(0), str(task.examples.roles.ids)
    if TARGET not in table.columns or (ids in table.columns and not _shift_in(table, ids)):
        return NEXT_TOKEN
    target, shape = task.batch.target, task.output.shape[1:]
    if dtypes.is_float(target.dtype) and shape in (target.shape[1:], (*target.shape[1:], 1)):
        return "mse"
    if shape not in ((), (1,)):
        return CROSS_ENTROPY
    if not task.examples.classes:
        message = "one output and a target of integers suit more than one loss"
        raise EshkolError("usage", message, hint="choose with --loss binary, or --loss mse")
    return BINARY


def _require_suitable(examples: Examples, loss: Any) -> None:
    if loss == NEXT_TOKEN and not examples.roles.ids:
        raise refusal("next-token needs a model that takes token ids [batch length]")
    if loss != NEXT_TOKEN and not examples.columns.keys() & {TARGET, PARTNER}:
        hint = "name a column with --target-column; only next-token needs none"
        raise refusal(f"the training data has no array named {TARGET}, and no such column", hint)
    if loss != NEXT_TOKEN and examples.is_padded and not examples.roles.mask:
        raise refusal(
            "these sequences must be padded, but the model takes no mask to ignore the padding by",
            "give all one length in an .npz file, or add a mask to the inputs of forward",
        )
    if loss == "mse" and examples.classes:
        raise refusal(f"mse needs numbers, but the target is {listing(examples.classes, 4)}")


def _require_room(examples: Examples, room: int) -> None:
    if len(examples.classes) > room:
        raise refusal(
            f"the data has {len(examples.classes)} classes ({listing(examples.classes)}),"
            f" but the model's output has room for {room}",
            "remove the examples of the others, or give the model a wider head",
        )


def _cross_entropy(plain: Objective, task: _Task) -> Objective:
    output, prediction, examples = task.output, task.prediction, task.examples
    if output.ndim == 3 and task.batch.target.ndim == 2 and _has_gaps(examples):
        return _for_each_token(replace(plain, loss=_of_library("token-cross-entropy")), task)
    name = str(prediction.name)
    axis = find_class_axis(
        output, examples.training.table(0), task.class_axis, prediction.graph, name
    )
    _require_room(examples, output.shape[axis])
    for table in examples.tables():
        check_classes(table, output.shape, axis)
    notes = []
    if task.class_axis is None and output.ndim > 2:
        notes.append(f"the classes are taken to lie along axis {axis}; see --class-axis")
    suited = replace(plain, metrics=metrics.of_classes(axis), options=(Keyword("axis"), axis))
    is_normalised = sums_to_one(output, axis).all()
    if _are_shares(output) and (scores := task.scores_before(ops.softmax)):
        if not is_normalised:
            raise EshkolError(
                "loss",
                f"the model ends in softmax, but its output does not sum to 1 along axis {axis},"
                " where the classes lie",
                hint="make forward return the logits, or write the loss in a file",
            )
        notes.append("the model ends in softmax, so the loss is taken from its logits")
        suited = replace(suited, scores=scores, loss=_of_library("negative-log-likelihood"))
    elif is_normalised:
        notes.append("the output holds probabilities, so the loss does not apply softmax")
        suited = replace(suited, loss=_of_library("probability-cross-entropy"))
    return replace(suited, notes=notes)


def _has_gaps(examples: Examples) -> bool:
    targets = (table.columns[TARGET] for table in examples.tables())
    return any(is_ragged(each) or (each == IGNORED).any() for each in targets)


def _for_each_token(plain: Objective, task: _Task) -> Objective:
    """The logarithms of a softmax are logits too."""
    classes = task.output.shape[-1]
    for table in task.examples.tables() if TARGET in task.examples.columns else ():
        if found := table.first(TARGET, lambda x: (x != IGNORED) & ((x < 0) | (x >= classes))):
            raise label_refusal(*found, classes)
    return replace(
        plain,
        metrics=metrics.of_tokens,
        scores=task.scores_before(ops.softmax) if _are_shares(task.output) else None,
        count=lambda target: int(metrics.token_count(target)),
    )


def _are_shares(output: np.ndarray) -> bool:
    return bool(((output >= 0) & (output <= 1)).all())


def _binary(plain: Objective, task: _Task) -> Objective:
    _require_room(task.examples, 2)
    for table in task.examples.tables():
        if found := table.first(TARGET, lambda x: (x < 0) | (x > 1)):
            message = f"the label {found[0]} in {found[1]} is not from 0 to 1"
            raise refusal(message, "correct that example, or remove it")
    suited = replace(plain, metrics=metrics.of_logits)
    if _are_shares(task.output) and (scores := task.scores_before(ops.sigmoid)):
        note = "the model ends in sigmoid, so the loss is taken from its logits"
        return replace(suited, scores=scores, notes=[note])
    return suited


def _next_token(plain: Objective, task: _Task) -> Objective:
    for table in task.examples.tables() if TARGET in task.examples.columns else ():
        if shift := _shift_in(table, str(task.examples.roles.ids)):
            raise refusal(shift, "leave the target out; for a shifted one, use cross-entropy")
    return replace(
        _for_each_token(plain, task),
        metrics=metrics.of_next_tokens,
        count=lambda target: int(metrics.token_count(target[:, 1:])),
    )


def _shift_in(table: Table, name: str) -> str | None:
    """Return how the target differs from the ids in the column `name`, if it does."""
    ids, target = table.columns[name], table.columns[TARGET]
    if target.shape != ids.shape or is_ragged(target) != is_ragged(ids):
        return f"the target of next-token must have the shape of {name}"
    found = table.first(TARGET, lambda x: (x != elements_of(ids)) & (x != IGNORED))
    return found and f"{found[1]} differs from {name}, but next-token does the shifting itself"


_SUITING: dict[str, Callable[[Objective, _Task], Objective]] = {
    "mse": lambda plain, _: replace(plain, metrics=metrics.of_regression),
    CROSS_ENTROPY: _cross_entropy,
    BINARY: _binary,
    NEXT_TOKEN: _next_token,
}


def _of_library(name: str) -> Procedure:
    return _builtin(f"eshkol/losses:{name}")


def _builtin(target: str) -> Procedure:
    module, _, name = target.partition(":")
    return Interpreter(registry.installed()).evaluate(f"(require {module}) {name}")


def _from_file(path: Path, prediction: Prediction) -> Objective:
    """The file is the user's own, so it has every permission."""
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    provided = exports(interpreter.load(source := read_file(path)))
    loss, measure = (getattr(provided.get(x), "value", None) for x in ("loss", "metrics"))
    if not isinstance(loss, Procedure):
        hint = "define (loss output target) in it"
        raise EshkolError("loss", f"{path} defines no loss", hint=hint)

    def measured(scores: Any, target: Any) -> dict[str, Any]:
        found = machine.call(measure, Tensor(scores), Tensor(target))
        if not isinstance(found, Record):
            raise EshkolError("loss", f"metrics in {path} must give a record, got {mention(found)}")
        return {name: one_float(f"the metric {name}", x, None) for name, x in found.fields.items()}

    name = f"{path.name} {zlib.crc32(source.text.encode())}"
    return Objective(name, prediction, loss, measured if measure else metrics.none)
