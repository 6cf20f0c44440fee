"""What training minimises: a loss, in Eshkol, of one of the model's outputs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import ops
from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.modules import exports
from eshkol_lang.evaluator.procedures import is_number
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import operand
from eshkol_port import registry
from eshkol_port.graph.graph import Graph
from eshkol_port.model.model import Model, StrPath

_KEEP_PROBABILITIES = {
    ops.cast,
    ops.reshape,
    ops.squeeze,
    ops.unsqueeze,
    ops.permute,
    ops.transpose,
}


class Objective:
    """`fixed_batch` is the one batch size that the model takes, if it takes only one."""

    def __init__(self, model: Model, loss: StrPath, output: str | None) -> None:
        self.program, self.output, self.notes = model._program, output, []
        graph = model._graph
        if graph:
            self.output = self._chosen(graph.outputs)
            if output is None and len(graph.outputs) > 1:
                self.notes.append(f"the loss is on the output {self.output}; see --loss-on")
        self.fixed_batch = _fixed_batch(model, self.output)
        if loss == "cross-entropy" and graph and _ends_in_softmax(graph, str(self.output)):
            self.loss = _builtin("eshkol/losses:probability-cross-entropy")
            self.notes.append("the model ends in softmax, so the loss does not apply it again")
        elif str(loss).lower().endswith(".esk") or isinstance(loss, os.PathLike):
            self.loss = _from_file(Path(loss))
        else:
            self.loss = _builtin(registry.installed().find("loss", loss).target)

    def _chosen(self, outputs: Mapping[str, Any]) -> str:
        floats = [name for name, value in outputs.items() if dtypes.is_float(value.dtype)]
        if not floats:
            message = "the model has no float output, so no gradient can reach its weights"
            raise EshkolError("model", message, hint="make forward return scores, not their argmax")
        if self.output is not None and self.output not in floats:
            hint = did_you_mean(self.output, floats) or f"its float outputs: {listing(floats)}"
            raise EshkolError("usage", f"the model has no float output {self.output}", hint=hint)
        return self.output or floats[0]

    def __call__(self, weights: Mapping[str, Any], inputs: Mapping[str, Any], target: Any) -> Any:
        one_by_one = self.fixed_batch == 1 and len(target) > 1
        output = (self._each if one_by_one else self._output)(weights, inputs)
        loss = machine.call(self.loss, Tensor(output), Tensor(target))
        array = (
            as_array(operand(loss), dtypes.F64) if is_number(loss) else getattr(loss, "array", None)
        )
        if array is None or array.size != 1 or not dtypes.is_float(array.dtype):
            message = f"a loss must be one float, got {mention(loss)}"
            raise EshkolError("loss", message, hint="reduce it with mean")
        return jnp.reshape(array, ())

    def _output(self, weights: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        outputs = self.program.evaluate(weights, inputs)
        return outputs[self._chosen(outputs)]

    def _each(self, weights: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        """Run a model that takes one example at a time on each of a batch."""

        def one(rows: Mapping[str, Any]) -> Any:
            return failures.collect(lambda: self._output(weights, {**inputs, **rows}))

        output, failure = jax.vmap(one)({name: x[:, None] for name, x in inputs.items() if x.ndim})
        failures.report(failure)
        return output[:, 0] if output.shape[1:2] == (1,) else output


def _fixed_batch(model: Model, output: str | None) -> int | None:
    """A batch size may be fixed in an input's type, or only by a reshape on the way out."""
    shapes: list[Any] = [each.pattern.shape for each in model._program.inputs if each.pattern]
    declared = [shape[0] for shape in shapes if shape and isinstance(shape[0], int)]
    if declared or not model._graph:
        return declared[0] if declared else None
    return 1 if model._graph.outputs[str(output)].shape[:1] == (1,) else None


def _ends_in_softmax(graph: Graph, output: str) -> bool:
    producers = graph.producers()
    node = producers.get(graph.outputs[output])
    while node and node.op in _KEEP_PROBABILITIES:
        node = producers.get(node.operands[0])
    return node is not None and node.op is ops.softmax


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
