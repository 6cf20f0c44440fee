"""The one output of a model that a loss is taken of."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax

from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.containers import Container
from eshkol_lang.tensors.op import Op
from eshkol_port.model.model import Model
from eshkol_port.training.logarithms import scores_behind

Arrays = Mapping[str, Any]


class Prediction:
    """`fixed_batch` is the one batch size that the model takes, if it takes only one.

    Without a graph, `name` and `notes` are settled by the first call.
    """

    def __init__(self, model: Model, name: str | None) -> None:
        self.program, self.graph, self.name = model._program, model._graph, name
        self.notes: list[str] = []
        if self.graph:
            self._choose(self.graph.outputs)
        self.fixed_batch = self._fixed_batch()

    def __call__(self, weights: Arrays, inputs: Arrays) -> Any:
        return self._over_batch(lambda inputs: self._output(weights, inputs), inputs)

    def before(self, last: Op) -> Callable[[Arrays, Arrays], Any | None]:
        """Return what gives the scores behind the output, or None unless the op `last` makes it."""
        return lambda weights, inputs: self._over_batch(
            lambda inputs: scores_behind(last, lambda: self._output(weights, inputs)), inputs
        )

    def _output(self, weights: Arrays, inputs: Arrays) -> Any:
        return self._choose(self.program.evaluate(weights, inputs))

    def _choose(self, outputs: Arrays) -> Any:
        tensors = {n: x for n, x in outputs.items() if not isinstance(x, Container | list | None)}
        floats = [name for name, value in tensors.items() if dtypes.is_float(value.dtype)]
        if not floats:
            message = "the model has no float output, so no gradient can reach its weights"
            raise EshkolError("model", message, hint="make forward return scores, not their argmax")
        if self.name is None:
            self.name = floats[0]
            if len(outputs) > 1:
                self.notes.append(f"the loss is on the output {self.name}; see --loss-on")
        if self.name not in floats:
            hint = did_you_mean(str(self.name), floats) or f"its float outputs: {listing(floats)}"
            raise EshkolError("usage", f"the model has no float output {self.name}", hint=hint)
        return outputs[self.name]

    def _over_batch(self, run: Callable[[Arrays], Any], inputs: Arrays) -> Any:
        """Map a model that takes one example at a time over the batch."""
        rows = {name: x for name, x in inputs.items() if x.ndim}
        if self.fixed_batch != 1 or all(len(x) == 1 for x in rows.values()):
            return run(inputs)

        def one(row: Arrays) -> Any:
            return failures.collect(lambda: run({**inputs, **row}))

        output, failure = jax.vmap(one)({name: x[:, None] for name, x in rows.items()})
        failures.report(failure)
        return output[:, 0] if output is not None and output.shape[1:2] == (1,) else output

    def _fixed_batch(self) -> int | None:
        """A batch size may be fixed in an input's type, or only by a reshape on the way out."""
        shapes: list[Any] = [each.pattern.shape for each in self.program.inputs if each.pattern]
        declared = [shape[0] for shape in shapes if shape and isinstance(shape[0], int)]
        if declared or not self.graph:
            return declared[0] if declared else None
        return 1 if self.graph.outputs[str(self.name)].shape[:1] == (1,) else None
