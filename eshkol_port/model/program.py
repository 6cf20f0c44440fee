"""A model's source, loaded: a function from weights and inputs to outputs."""

from __future__ import annotations

import os
import posixpath
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from eshkol_lang import limits, places
from eshkol_lang.data import List, Record, Tensor, TracedList, Values
from eshkol_lang.errors import EshkolError, Source, counted, listing, site
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.modules import exports
from eshkol_lang.evaluator.procedures import Closure, boxed, is_number
from eshkol_lang.evaluator.scope import Cell, Module
from eshkol_lang.graph.control import as_one_value
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.graph.recorder import recording
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_lang.library import random
from eshkol_lang.syntax.forms import Name
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.containers import ListType, OptionalType, Unranked, instance
from eshkol_lang.tensors.op import as_array
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.transforms import modes
from eshkol_port.model import paths
from eshkol_port.model.adapters import Adapters
from eshkol_port.model.inputs import Gate, Input
from eshkol_port.model.port import SOURCE_FILE, Port
from eshkol_port.model.staged import Staged
from eshkol_port.registry import Plugins


def _inputs(name: str, forward: Closure, outside: Mapping[str, str]) -> dict[str, Input]:
    """Return the inputs that a parameter stands for, by their dotted names in the source."""
    signature = forward.code.signature
    types = signature.tensors() if signature else {}
    if held := [path for path in types if path.startswith(f"{name}.")]:
        return {path: Input(outside.get(path, path), types[path]) for path in held}
    wrappers, pattern = (signature and signature.wrapped(name)) or ((), types.get(name))
    return {name: Input(outside.get(name, name), pattern, wrappers)}


def _in_original_order(found: dict[str, Any], original: Collection[str]) -> dict[str, Any]:
    """Gathering tensors in lists may have changed their order."""
    is_gathered = found.keys() == set(original) and any("." in name for name in found)
    return {name: found[name] for name in original} if is_gathered else found


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield an output, or by their dotted names those in a record or in a list of records."""
    is_fixed = isinstance(value, List) and not isinstance(value, TracedList)
    if is_fixed and {type(item) for item in value} == {Record}:
        value = Record({str(position): item for position, item in enumerate(value)})
    if not isinstance(value, Record):
        yield name, value
        return
    for field, item in value.fields.items():
        yield from _fields(f"{name}.{field}" if name else field, item)


class Sources:
    """An interpreter for a model's files. `folder` is only what messages call their place."""

    def __init__(self, port: Port, folder: Path, plugins: Plugins, allow: Collection[str]) -> None:
        if unknown := set(allow) - PERMISSIONS:
            known = listing(sorted(PERMISSIONS))
            raise EshkolError(
                "usage", f"cannot allow {listing(unknown)}", hint=f"choose from {known}"
            )
        if absent := set(port.provenance.plugins) - {entry.plugin for entry in plugins.entries}:
            raise EshkolError("plugin", f"this model needs the plugin {listing(absent)}")
        self._sources = {
            name: Source(str(folder / name), text) for name, text in port.sources.items()
        }
        self.main, self._folder = self._sources[SOURCE_FILE], folder
        self.interpreter = Interpreter(plugins, allow=allow, find_source=self._find)

    def _find(self, name: str, requirer: Source) -> Source | None:
        here = next((path for path, source in self._sources.items() if source is requirer), "")
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(here), f"{name}.esk"))
        found = self._sources.get(beside) or self._sources.get(f"{name}.esk")
        if not found and (beside.startswith(("../", "/")) or os.path.islink(self._folder / beside)):
            message = f"{name}.esk is outside the model's folder"
            raise EshkolError("file", message, hint="keep a copy in that folder, not a link")
        return found


def forward_of(module: Module) -> Closure:
    cell = exports(module).get("forward")
    forward = cell.value if isinstance(cell, Cell) else None
    if not isinstance(forward, Closure) or not forward.code.required:
        hint = "define (forward p input …), and provide it"
        raise EshkolError("model", f"{module.source.name} provides no forward function", hint=hint)
    return forward


class Program:
    def __init__(self, port: Port, folder: Path, plugins: Plugins, allow: Collection[str]) -> None:
        sources = Sources(port, folder, plugins, allow)
        self._output_names = port.provenance.outputs
        self.forward = forward = forward_of(sources.interpreter.load(sources.main))
        self.declarations, self.adapters = sources.interpreter.weights, Adapters((), {})
        self._parameters = {
            name: _inputs(name, forward, port.provenance.inputs)
            for name in forward.code.required[1:]
        }
        inputs = {path: x for each in self._parameters.values() for path, x in each.items()}
        self.inputs = list(_in_original_order(inputs, port.provenance.inputs).values())
        self.gate, self.staged = Gate(self.inputs), Staged(self.evaluate)

    def has_named_sizes(self) -> bool:
        shapes = (each.pattern.shape or () for each in self.inputs if each.pattern)
        return any(not isinstance(extent, int) for shape in shapes for extent in shape)

    def evaluate(
        self, weights: Mapping[str, Any], inputs: Mapping[str, Any], key: Any = None
    ) -> OrderedDict[str, Any]:
        """Run `forward` under the current handler. JAX keeps the order of an `OrderedDict`.

        Random draws start from `key`, or from the seed 0, unless a training step makes them.
        """
        arguments = [self._argument(name, inputs) for name in self._parameters]
        site.span = self.forward.code.span
        with nullcontext() if "training" in modes.current() else random.generating(key):
            p = paths.as_record(self.adapters.merged(weights))
            with limits.counting_steps():
                result = machine.call(self.forward, p, *arguments)
        if not (named := self._named(result)):
            raise self._bad_result("forward returns no output")
        return OrderedDict((name, self._array(name, value)) for name, value in named)

    def _argument(self, name: str, inputs: Mapping[str, Any]) -> Any:
        given = {path: inputs[each.name] for path, each in self._parameters[name].items()}
        if name not in given:
            return paths.as_record({p.removeprefix(f"{name}."): x for p, x in given.items()}, name)
        return False if given[name] is None else boxed(given[name])

    def _named(self, result: Any) -> list[tuple[str, Any]]:
        if isinstance(result, Record):
            fields = _in_original_order(dict(_fields("", result)), self._output_names)
            return [(self._output_names.get(f, f), value) for f, value in fields.items()]
        several = result.items if isinstance(result, Values) else result
        values = list(several) if isinstance(several, List | tuple) else [result]
        names = list(self._output_names.values())
        if len(values) != len(names):  # Then a position does not say which output this is.
            taken, names = names, [f"output_{i}" if i else "output" for i in range(len(values))]
            if not set(names).isdisjoint(taken):
                count = counted(len(values), "unnamed output")
                raise self._bad_result(f"forward returns {count} in place of {listing(taken)}")
        return list(zip(names, values, strict=True))

    def _array(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor | TracedList):
            return value.array
        if value is False:
            return None
        if isinstance(value, List) and all(isinstance(item, Tensor) for item in value):
            return [item.array for item in value]
        if is_number(value):
            numbers = operand(value)
            return as_array(numbers, dtypes.in_effect(numbers.natural_dtype))
        raise self._bad_result(f"the output {name} must be a tensor, got {mention(value)}")

    def _bad_result(self, message: str) -> EshkolError:
        hint = "return a tensor, or several as (record :name tensor …)"
        return EshkolError("model", message, span=self.forward.code.span, hint=hint)

    def record(self, weights: Mapping[str, Any], roles: Mapping[str, str]) -> Graph:
        """Return the ops that `forward` performs, with every size of its signature left free."""
        graph = Graph()
        free: dict[str, sizes.Size] = {}
        graph.inputs = {each.name: self._abstract(each, free) for each in self.inputs}
        abstract = {path: Abstract(array.dtype, array.shape) for path, array in weights.items()}
        graph.weights = {abstract[p]: Weight(p, array, roles[p]) for p, array in weights.items()}
        with places.tracing("exported or inspected"), recording(graph) as recorder:
            outputs = self.evaluate(abstract, graph.inputs)
            values = (
                as_one_value(tuple(x) if isinstance(x, list) else x) for x in outputs.values()
            )
            graph.outputs = dict(zip(outputs, recorder.checked(list(values)), strict=True))
        graph.remove_dead_nodes()
        return graph

    def _abstract(self, given: Input, free: dict[str, sizes.Size]) -> Abstract:
        pattern = given.pattern
        if not pattern or not pattern.dtype or pattern.shape is None or ... in pattern.shape[1:]:
            raise places.TraceStopped(
                "model",
                f"the input {given.name} has no declared dtype and rank",
                span=self.forward.code.span,
                hint="annotate it, as in [x : (Tensor f32 [batch 10])]",
            )
        shape = tuple(
            free.setdefault(extent.text, sizes.variable(extent.text))
            if isinstance(extent, Name)
            else extent
            for extent in pattern.shape
        )
        type_: Any = Unranked(pattern.dtype) if ... in shape else TensorType(pattern.dtype, shape)  # type: ignore[arg-type]
        type_ = ListType(pattern.dtype, type_) if "List" in given.wrappers else type_
        return instance(OptionalType(type_) if "Optional" in given.wrappers else type_)
