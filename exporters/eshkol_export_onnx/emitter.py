"""Building an ONNX graph from a recorded one, with the writers of the operator table."""

from __future__ import annotations

import copy
from collections import ChainMap, Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import onnx_ir as ir

from eshkol_export_onnx import opsets
from eshkol_export_onnx.finiteness import finite_values
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.extents import Extent, Extents, Recipe, Value
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.graph.recorder import unchanged
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, concrete, literal
from eshkol_lang.tensors.containers import full_type
from eshkol_lang.tensors.op import Call, Op, handling
from eshkol_lang.tensors.sizes import Dim, Size
from eshkol_lang.transforms.recording import as_simpler_ops
from eshkol_onnx_ops.table import WRITERS
from eshkol_onnx_ops.types import to_code
from eshkol_onnx_ops.value_types import to_onnx
from eshkol_port.plugin import Export

_SIZE_OPERATORS = {"+": "Add", "-": "Sub", "*": "Mul", "min": "Min", "max": "Max"}


class GraphEmitter:
    """The table's `Emitter`. It is also the handler of the ops that a writer calls."""

    def __init__(self, export: Export, opset: int) -> None:
        self.export, self.opset = export, opset
        self.recorded = export.record()
        self.graph = ir.Graph([], [], nodes=[], opset_imports={"": opset})
        self.initializers, self.imports = self.graph.initializers, self.graph.opset_imports
        self.values: ChainMap[Value, ir.Value] = ChainMap()
        self.extents = Extents(self.recorded.inputs.values())
        self.made: ChainMap[Hashable, Any] = ChainMap()
        self.taken = {*self.recorded.inputs, *self.recorded.outputs, *export.outside_weights()}
        self.counts: Counter[str] = Counter()
        self.lowering: set[Op] = set()
        self._scope = ""

    def build(self, title: str) -> ir.Graph:
        self.graph.name = title
        for name, abstract in self.recorded.inputs.items():
            self.values[abstract] = self._described(ir.Value(name=name), abstract)
            self.graph.inputs.append(self.values[abstract])
        with handling(self._call):
            outputs = self.inline(self.recorded, list(self.recorded.inputs.values()))
        for name, abstract in zip(self.recorded.outputs, outputs, strict=True):
            self.graph.outputs.append(self._described(self._output(name, abstract), abstract))
        return self.graph

    def inline(self, graph: Graph, arguments: Sequence[Abstract]) -> list[Abstract]:
        self.values.update(zip(graph.inputs.values(), map(self._value, arguments), strict=True))
        self.extents.learn(graph.inputs.values())
        for node in graph.nodes:
            self._scope = self._scope_of(node)
            try:
                self._write(node.call, node.result)
            except EshkolError as error:
                error.span = error.span or node.span
                raise
        return list(graph.outputs.values())

    def _scope_of(self, node: Node) -> str:
        """Name a layer's nodes as PyTorch does. That names its weights if they have no names."""
        weights = self.recorded.weights
        paths = [weights[x].name.split(".")[:-1] for _, x in node.call.tensors() if x in weights]
        return "/".join(["", *paths[0], ""]) if paths and paths[0] else ""

    def subgraph(
        self, inputs: Sequence[Abstract], write: Callable[[GraphEmitter], Sequence[Abstract]]
    ) -> ir.Graph:
        inner = copy.copy(self)
        inner.graph = ir.Graph([], [], nodes=[], name=self._fresh("body"))
        inner.values, inner.made = self.values.new_child(), self.made.new_child()
        inner.extents = self.extents.extended(inputs)
        for abstract in inputs:
            inner.values[abstract] = ir.Value(name=self._fresh("state"))
            inner.graph.inputs.append(
                self._described(inner.values[abstract], abstract, named=False)
            )
        with handling(inner._call):
            for abstract in write(inner):
                value = inner._own(inner._value(abstract))
                inner.graph.outputs.append(self._described(value, abstract, named=False))
        return inner.graph

    def _call(self, call: Call) -> Any:
        call = abstracted(call)
        result = infer(call)
        if not call.op.is_random and (kept := unchanged(call, result)):
            return kept
        self._write(call, result)
        return result

    def _write(self, call: Call, result: Any) -> None:
        writer = WRITERS.get(call.op)
        written = writer(self, **call.arguments) if writer else self._lower(call)
        results, made = (x if isinstance(x, list) else [x] for x in (result, written))
        self.values.update(zip(results, map(self._value, made), strict=True))
        self.extents.learn(results)
        for each in results:
            if isinstance(each, Abstract):
                opsets.check_dtype(each.dtype, self.opset)

    def _lower(self, call: Call) -> Any:
        refusal = EshkolError("unsupported", f"{call.op.name} has no counterpart in ONNX")
        if call.op in self.lowering:
            raise refusal
        self.lowering.add(call.op)
        try:
            return as_simpler_ops(call)
        except EshkolError as error:
            refusal.label = None if error.message == refusal.message else error.message
            raise refusal from None
        finally:
            self.lowering.remove(call.op)

    def node(
        self, op_type: str, *inputs: Any, outputs: int | None = None, **attributes: Any
    ) -> Any:
        operands = [None if each is None else self._value(each) for each in inputs]
        while operands and operands[-1] is None:
            operands.pop()
        if op_type == "Transpose" and (inner := self._transposition(operands[0])):
            order = [inner.attributes["perm"].value[axis] for axis in attributes["perm"]]
            is_undone = order == sorted(order)
            return inner.inputs[0] if is_undone else self.node(op_type, *inner.inputs, perm=order)
        if "." not in op_type:
            known = tuple(x.dtype if type(x) is Abstract else None for x in inputs)
            opsets.check_node(op_type, self.opset, known[: len(operands)], tuple(attributes))
        key = op_type, *operands, outputs, *map(_attribute_key, attributes.items())
        if key not in self.made or op_type.startswith("Random"):
            domain, _, op_type = op_type.rpartition(".")
            self.imports.setdefault(domain, 1)
            settings = {
                k: _tensor(v) if isinstance(v, np.ndarray) else v for k, v in attributes.items()
            }
            node = ir.node(
                op_type,
                operands,
                settings,
                domain=domain,
                num_outputs=outputs or 1,
                name=self._scope + (name := self._fresh(op_type)),
            )
            for position, value in enumerate(node.outputs):
                value.name = self._fresh(op_type) if position else name
            self.graph.append(node)
            self.made[key] = list(node.outputs) if outputs else node.outputs[0]
        return self.made[key]

    def _transposition(self, value: ir.Value | None) -> ir.Node | None:
        node = value and value.producer()
        return node if node and node.op_type == "Transpose" else None

    def is_finite(self, value: Abstract) -> bool:
        return value in self._finite

    @cached_property
    def _finite(self) -> set[Abstract]:
        return finite_values(self.recorded)

    def _fresh(self, stem: str) -> str:
        while True:
            self.counts[stem] += 1
            if (name := f"{stem}_{self.counts[stem]}") not in self.taken:
                return name

    def needs_opset(self, opset: int, feature: str) -> None:
        if self.opset < opset:
            raise opsets.OpsetTooOld(self.opset, opset, feature)

    def needs_domain(self, domain: str, version: int) -> None:
        self.imports[domain] = max(self.imports.get(domain, 1), version)

    def weight_array(self, weight: Abstract) -> np.ndarray | None:
        if weight in self.recorded.weights:
            return np.asarray(self.export.weights[self.recorded.weights[weight].name])
        return concrete(weight)

    def typed(self, result: ir.Value, dtype: dtypes.DType, shape: Sequence[Dim]) -> Abstract:
        self.values[abstract := Abstract(dtype, tuple(shape))] = result
        self.extents.learn([abstract])
        return abstract

    def _value(self, value: Value | ir.Value) -> ir.Value:
        if isinstance(value, ir.Value):
            return value
        if value not in self.values:
            assert isinstance(value, Abstract)
            opsets.check_dtype(value.dtype, self.opset)
            is_stored = value in self.recorded.weights
            self.values[value] = self._weight(value) if is_stored else self._literal(value)
        return self.values[value]

    def _initializer(self, weight: Abstract) -> tuple[ir.Value, tuple[int, ...] | None]:
        outside, array = self.export.outside(self.recorded.weights[weight].name)
        if outside.name in self.recorded.inputs:
            raise EshkolError("weights", f"an input and a weight are both named {outside.name}")
        if outside.name not in self.initializers:
            tensor = ir.tensor(np.asarray(array, order="C"), name=outside.name)
            self.initializers[outside.name] = ir.Value(name=outside.name, const_value=tensor)
        return self.initializers[outside.name], outside.axes

    def _weight(self, weight: Abstract) -> ir.Value:
        stored, axes = self._initializer(weight)
        return self.node("Transpose", stored, perm=axes) if axes else stored

    def stored_transposed(self, weight: Abstract) -> ir.Value | None:
        stored, axes = (
            self._initializer(weight) if weight in self.recorded.weights else (None, None)
        )
        return stored if axes == (1, 0) else None

    def _literal(self, value: Abstract) -> ir.Value:
        assert value.content is not None
        if not value.holds_sizes:
            return self.node("Constant", value=np.asarray(value.content, order="C"))
        pieces = [self._computed(self.extents.recipe(size)) for size in value.content.flat]
        made = self.node("Concat", *pieces, axis=0) if pieces[1:] else pieces[0]
        if value.ndim != 1:
            made = self.node("Reshape", made, self.sizes(value.shape))
        return (
            made if value.dtype == dtypes.I64 else self.node("Cast", made, to=to_code(value.dtype))
        )

    def sizes(self, sizes: Dim | Sequence[Dim]) -> ir.Value:
        return self._literal(literal(np.array(sizes, object), dtypes.I64))

    def _computed(self, recipe: Recipe) -> ir.Value:
        """Return a size as a vector of one element."""
        if isinstance(recipe, int):
            return self.sizes([recipe])
        if isinstance(recipe, Extent):
            if recipe.axis is None:
                return self._value(recipe.value)
            return self.node("Shape", recipe.value, start=recipe.axis, end=recipe.axis + 1)
        operands = [self._computed(operand) for operand in recipe.operands]
        if recipe.operator == "floor-quotient":
            multiple = self.node("Sub", operands[0], self.node("Mod", *operands))
            return self.node("Div", multiple, operands[1])
        return reduce(lambda a, b: self.node(_SIZE_OPERATORS[recipe.operator], a, b), operands)

    def _output(self, name: str, abstract: Abstract) -> ir.Value:
        value = self._value(abstract)
        if value.name == name:
            return value
        if name in self.recorded.inputs or name in self.graph.initializers:
            raise EshkolError("model", f"the output {name} has the name of an input or a weight")
        value = self._own(value)
        value.name = name
        return value

    def _own(self, value: ir.Value) -> ir.Value:
        """Return `value`, or a copy if it cannot be one more output of this graph."""
        producer = value.producer()
        if producer and producer.graph is self.graph and value not in self.graph.outputs:
            return value
        self.graph.append(node := ir.node("Identity", [value], name=self._fresh("Identity")))
        node.outputs[0].name = node.name
        return node.outputs[0]

    def _described(self, value: ir.Value, abstract: Abstract, *, named: bool = True) -> ir.Value:
        opsets.check_dtype(abstract.dtype, self.opset)
        type_ = full_type(abstract)
        described = to_onnx(type_, self._dimension) if named else to_onnx(type_)
        value.type, value.shape = described.type, described.shape
        return value

    def _dimension(self, size: Dim) -> int | str | None:
        if not isinstance(size, Size):
            return size
        name = str(size)
        return (
            None
            if "?" in name or "broadcast(" in name
            else self.export.provenance.sizes.get(name, name)
        )


def _tensor(array: np.ndarray) -> ir.TensorProtocol:
    if array.dtype != dtypes.STRING:
        return ir.tensor(array)
    return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape))


def _attribute_key(attribute: tuple[str, Any]) -> Hashable:
    name, value = attribute
    if isinstance(value, np.ndarray):
        content = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
        return name, value.dtype, value.shape, content
    if isinstance(value, ir.Attr):
        return name, id(value)
    return name, tuple(value) if isinstance(value, list) else value
