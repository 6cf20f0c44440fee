"""ONNX nodes to a graph of Eshkol ops."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eshkol_import_onnx import derivatives, functions, ranks, support
from eshkol_import_onnx.definitions import from_file, from_plugins
from eshkol_import_onnx.faults import invalid
from eshkol_import_onnx.loading import GRADIENT, OnnxModel, needed_nodes, with_subgraphs
from eshkol_import_onnx.protos import MAP_READERS
from eshkol_import_onnx.scopes import scope_of
from eshkol_import_onnx.storage import Storage
from eshkol_import_onnx.support import Definitions, Operator
from eshkol_lang.errors import EshkolError, site
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Graph
from eshkol_lang.graph.recorder import current_recorder, is_recording, recording
from eshkol_lang.limits import Exceeded
from eshkol_lang.tensors import containers, dtypes, rules, sizes
from eshkol_lang.tensors.abstract import MAX_RANK, Abstract, TensorType, check_size
from eshkol_lang.tensors.containers import Container, Unranked
from eshkol_onnx_ops import table
from eshkol_onnx_ops.table import Body, Reader, Unsupported
from eshkol_onnx_ops.value_types import from_onnx


def translate(model: OnnxModel, ops: Path | None = None) -> tuple[Graph, set[str]]:
    """Return the graph, and the names of the weights whose role is a guess.

    `ops` is a file of Eshkol that defines operators.
    """
    used = {Operator.of(node, model.opsets).name for node in model.all_nodes()}
    definitions = from_plugins(used) | (from_file(ops, used) if ops else {})
    support.refuse_unsupported(model, definitions)
    graph, source = Graph(), model.content.graph
    storage, named_sizes = Storage(model, graph), dict[str, sizes.Size]()
    scope = _Scope(model, storage, definitions, ChainMap(), model.opsets)
    ranks.copies.set([])
    site.span = None  # Or an error would point into whatever source ran last.
    with recording(graph) as recorder:
        for value in source.inputs:
            if not value.is_initializer():  # That is a default, not a required input.
                with scope.blaming(f"the input {value.name}"):
                    graph.inputs[str(value.name)] = scope.values[value] = _input(value, named_sizes)
        results = recorder.checked([*map(control.as_one_value, scope.outputs_of(source))])
        graph.outputs = dict(zip((str(x.name) for x in source.outputs), results, strict=True))
    storage.forget_unused_constants()
    return graph, storage.guessed


def _input(value: ir.Value, named: dict[str, sizes.Size]) -> Abstract:
    def size(dim: int | ir.SymbolicDim) -> sizes.Dim | None:
        if isinstance(dim, int):
            return dim if dim >= 0 else None
        if dim.value in (None, "", "?", "-1", "None"):
            return None
        return named.setdefault(str(dim.value), sizes.variable(str(dim.value)))

    if isinstance(type_ := from_onnx(value.type, value.shape, size), TensorType):
        rules.require(len(type_.shape) <= MAX_RANK, f"has more than {MAX_RANK} axes")
        check_size("the tensor", type_)
    return containers.instance(type_)


def _is_unranked(value: Any) -> bool:
    return isinstance(value, Container) and isinstance(value.type, Unranked)


def _subject(node: ir.Node) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.outputs), node).name}"


@dataclass(frozen=True)
class _Scope:
    """Where a graph's nodes are translated. `caller` is the node whose function it is part of."""

    model: OnnxModel
    storage: Storage
    definitions: Definitions
    values: ChainMap[ir.Value, Any]
    opsets: Mapping[str, int]
    caller: ir.Node | None = None

    def inner(self, given: Mapping[ir.Value, Any] | None = None) -> _Scope:
        return replace(self, values=self.values.new_child(dict(given or {})))

    @contextmanager
    def blaming(self, subject: str) -> Iterator[None]:
        path = self.model.path
        try:
            yield
        except Unsupported as feature:
            message = f"{path}: {subject} has {feature}, which is not supported"
            raise _Blamed("unsupported", message, hint=feature.hint) from None
        except rules.Mismatch as objection:
            raise _Blamed.of(invalid(path, f"{subject} {objection}")) from None
        except EshkolError as error:
            if isinstance(error, _Blamed) or error.code in ("file", "invalid-model", "plugin"):
                raise
            if error.span:  # It is in a definition that the user wrote.
                raise
            if isinstance(error, Exceeded):
                message = f"{path}: in {subject}, {error.message}"
                raise _Blamed(error.code, message, hint=error.hint) from None
            details = f" ({error.label})" if error.label else ""
            raise _Blamed.of(invalid(path, f"in {subject}, {error.message}{details}")) from None

    def outputs_of(self, graph: ir.Graph, then: ranks.Rest | None = None) -> list[Any]:
        for value in graph.initializers.values():
            if value not in self.values:
                with self.blaming(f"the initializer {value.name}"):
                    self.values[value] = self.storage.initializer(value)
        return self.run(needed_nodes(graph), graph.outputs, then)

    def run(
        self, nodes: Sequence[ir.Node], outputs: Sequence[ir.Value], then: ranks.Rest | None = None
    ) -> list[Any]:
        """Return the values of `outputs`, or what `then` makes of them."""

        def rest(position: int, results: Sequence[Any]) -> list[Any]:
            (inner := self.inner())._define(nodes[position], results)
            return inner.run(nodes[position + 1 :], outputs, then)

        for position, node in enumerate(nodes):
            if self.caller is None and is_recording():
                current_recorder().scope = scope_of(node)
            with self.blaming(_subject(self.caller or node)):
                if x := self._squeezed_freely(node):
                    return ranks.squeezed(x, _subject(node), partial(rest, position))
                self._define(node, self._results(node))
                read = (self.values.get(x) for x in node.outputs if x.uses() or then)
                if node.op_type == "If" and any(map(_is_unranked, read)):
                    return self._for_each_branch(node, partial(rest, position))
        results = [self.values[value] for value in outputs]
        return then(results) if then else results

    def _squeezed_freely(self, node: ir.Node) -> Abstract | None:
        """Return the input of a Squeeze that names no axes, if it has a free size."""
        x, *axes = self._inputs(node) or [None]
        has_axes = "axes" in node.attributes or any(map(table.is_given, axes))
        is_free = node.op_type == "Squeeze" and isinstance(x, Abstract) and sizes.has_size(x.shape)
        return x if is_free and not has_axes else None

    def _for_each_branch(self, node: ir.Node, rest: ranks.Rest) -> list[Any]:
        graphs = (node.attributes[f"{side}_branch"].as_graph() for side in ("then", "else"))
        ways = (partial(self.inner().outputs_of, graph, rest) for graph in graphs)
        return ranks.fork(control.truth(self._inputs(node)[0]), _subject(node), *ways)

    def _inputs(self, node: ir.Node) -> list[Any]:
        return [None if value is None else self.values[value] for value in node.inputs]

    def _define(self, node: ir.Node, results: Sequence[Any]) -> None:
        for value, result in zip_longest(node.outputs, results[: len(node.outputs)]):
            if result is not None:
                self.values[value] = result
            elif value.uses() or value.is_graph_output():
                raise Unsupported(f"the extra output {value.name}")

    def _results(self, node: ir.Node) -> Sequence[Any]:
        operator, inputs = Operator.of(node, self.opsets), self._inputs(node)
        if operator.name == "Constant":
            return [self.storage.constant(node, may_train=self.caller is None)]
        if weight := self.storage.merged_weight(node):
            return [weight]
        if self.caller is None and (defined := self.definitions.get(operator.name)):
            return self._read(node, operator, defined, inputs)
        if node.op_type not in MAP_READERS:  # Their map has become two inputs.
            support.check_against_schema(node, operator)
            support.check_operands(operator, inputs)
        if operator.name == GRADIENT:
            return derivatives.gradients(node, inputs, self._recomputed)
        if (reader := operator.reader) is None:
            return self._expanded(node, operator, inputs)
        results = self._read(node, operator, reader, inputs)
        first, result = next(iter(inputs), None), results[0]
        are_tensors = type(first) is type(result) is Abstract
        if operator.keeps_dtype and are_tensors and first.dtype != result.dtype:  # type: ignore[union-attr]
            raise Unsupported(f"an input of type {dtypes.name_of(first.dtype)}")  # type: ignore[union-attr]
        return results

    def _recomputed(
        self, given: Mapping[ir.Value, Any], nodes: Sequence[ir.Node], result: ir.Value
    ) -> Abstract:
        return self.inner(given).run(nodes, [result])[0]

    def _read(
        self, node: ir.Node, operator: Operator, reader: Reader, inputs: Sequence[Any]
    ) -> list[Any]:
        exact = any(isinstance(x, Abstract) and x.dtype == dtypes.F64 for x in inputs)
        keywords = support.keywords(node, operator, reader, self.model.path, exact=exact)
        keywords |= {k: self._body(v) for k, v in keywords.items() if isinstance(v, ir.Graph)}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        try:
            reader.signature.bind(*inputs, **keywords)
        except TypeError as error:
            raise Unsupported(f"{len(inputs)} inputs and these attributes ({error})") from None
        token = table.store.set(partial(self.storage.attribute, node))
        try:
            result = reader.function(*inputs, **keywords)
        finally:
            table.store.reset(token)
        return result if isinstance(result, list) else [result]

    def _body(self, graph: ir.Graph) -> Body:
        def run(arguments: Sequence[Any]) -> list[Any]:
            rules.require(len(arguments) == len(inputs), "has a subgraph with other inputs")
            return self.inner(dict(zip(inputs, arguments, strict=True))).outputs_of(graph)

        inputs = [value for value in graph.inputs if not value.is_initializer()]
        return Body([str(value.name) for value in inputs], len(graph.outputs), run)

    def _expanded(self, node: ir.Node, operator: Operator, inputs: Sequence[Any]) -> list[Any]:
        if not operator.has_function:
            raise Unsupported(f"a definition by way of {operator}")
        function = functions.body_of(node, operator, inputs)
        given = dict(zip_longest(function.inputs, inputs[: len(function.inputs)]))
        given |= self._captured(node, function)
        opsets = {**self.opsets, **function.opset_imports}
        inner = replace(self.inner(given), opsets=opsets, caller=self.caller or node)
        wanted = [x for x, own in zip(function.outputs, node.outputs, strict=False) if own.name]
        results = iter(inner.run(needed_nodes(function.graph, wanted), wanted))
        return [next(results, None) if own.name else None for own in node.outputs]

    def _captured(self, node: ir.Node, function: ir.Function) -> dict[ir.Value, Any]:
        """A function's copy of a graph attribute knows the values around the node only by name."""
        read = (x for each in with_subgraphs(node) if each is not node for x in each.inputs)
        outer = {x.name: self.values[x] for x in read if x is not None and x in self.values}
        named = {x for each in function.all_nodes() for x in each.inputs if x and x.name in outer}
        if clashes := [x.name for x in named if x.producer() or x.is_graph_input()]:
            raise Unsupported(f"a subgraph that reads a value named {clashes[0]}")
        return {x: outer[x.name] for x in named}


class _Blamed(EshkolError):
    """An error that already names its node."""

    @staticmethod
    def of(error: EshkolError) -> _Blamed:
        return _Blamed(error.code, error.message, hint=error.hint)
