"""A model and its reference as functions of plain arrays, which is all that the checks know.

A list's tensors become `NAME.0`, `NAME.1` and so on, and what is absent is left out.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from eshkol_lang.tensors.containers import Container
from eshkol_port.model.inputs import Gate, Input, converted, flattened, gathered
from eshkol_port.model.model import Model
from eshkol_port.model.staged import Staged

_GENERATED_LENGTH = 2


def as_flat(
    model: Model, given: Mapping[str, Any] | None
) -> tuple[Model, Mapping[str, Any] | None]:
    """Return the model for inputs like `given`, or for generated ones, and those inputs."""
    nested, graph = model._program, model._graph
    gives_lists = graph and any(isinstance(value, Container) for value in graph.outputs.values())
    if not (gives_lists or any(each.wrappers for each in nested.inputs)):
        return model, given

    def evaluate(weights: Mapping[str, Any], inputs: Mapping[str, Any], key: Any = None) -> Any:
        return OrderedDict(
            flattened(nested.evaluate(weights, gathered(nested.inputs, inputs), key))
        )

    values = None if given is None else converted(nested.inputs, given)
    flat = copy.copy(model)
    flat._program = program = copy.copy(nested)
    program.inputs = list(_flat_inputs(nested.inputs, values))
    program.gate = Gate(program.inputs)
    program.evaluate, program.staged = evaluate, Staged(evaluate)  # type: ignore[method-assign]
    return flat, values and flattened(values)


def _flat_inputs(inputs: Sequence[Input], values: Mapping[str, Any] | None) -> Iterator[Input]:
    for each in inputs:
        generated = [0] * _GENERATED_LENGTH if "List" in each.wrappers else 0
        names = flattened({each.name: generated if values is None else values[each.name]})
        yield from (Input(name, each.pattern) for name in names)
