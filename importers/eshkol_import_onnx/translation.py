"""ONNX nodes to a graph of Eshkol ops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import zip_longest

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx import support
from eshkol_import_onnx.loading import OnnxModel, invalid
from eshkol_import_onnx.roles import role_of
from eshkol_import_onnx.scopes import scope_of
from eshkol_import_onnx.tensors import elements
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.graph.recorder import recording
from eshkol_lang.ops.inference import LITERAL_LIMIT
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.rules import Mismatch
from eshkol_onnx_ops import table
from eshkol_onnx_ops.table import Unsupported
from eshkol_onnx_ops.types import to_dtype

_CONSTANT_DTYPES = {
    "value_float": dtypes.F32,
    "value_floats": dtypes.F32,
    "value_int": dtypes.I64,
    "value_ints": dtypes.I64,
}


def translate(model: OnnxModel) -> tuple[Graph, set[str]]:
    """Return the graph, and the names of the weights whose role is a guess."""
    support.refuse_unsupported(model)
    translation = _Translation(model)
    return translation.run(), translation.guessed


class _Translation:
    def __init__(self, model: OnnxModel) -> None:
        self.model = model
        self.graph = Graph()
        self.values: dict[ir.Value, Abstract] = {}
        self.sizes: dict[str, sizes.Size] = {}
        self.stored: dict[ir.Value, np.ndarray] = {}
        self.guessed: set[str] = set()

    def run(self) -> Graph:
        source = self.model.content.graph
        with recording(self.graph) as recorder:
            for value in source.initializers.values():
                with self._blaming(f"the initializer {value.name}"):
                    assert value.const_value is not None
                    self._store(
                        value, elements(value.const_value, self.model.path), is_initializer=True
                    )
            for value in source.inputs:
                if value not in self.values:  # An initializer is a default, not a required input.
                    with self._blaming(f"the input {value.name}"):
                        self.values[value] = self.graph.inputs[str(value.name)] = self._input(value)
            for node in self.model.nodes:
                recorder.scope = scope_of(node)
                with self._blaming(f"the {node.op_type} node {node.name or node.outputs[0].name}"):
                    self._node(node)
        self.graph.outputs = {str(value.name): self.values[value] for value in source.outputs}
        self._forget_unused_constants()
        return self.graph

    @contextmanager
    def _blaming(self, subject: str) -> Iterator[None]:
        path = self.model.path
        try:
            yield
        except Unsupported as feature:
            message = f"{path}: {subject} has {feature}, which is not supported"
            raise EshkolError("unsupported", message) from None
        except Mismatch as objection:
            raise invalid(path, f"{subject} {objection}") from None
        except EshkolError as error:
            if error.code in ("file", "invalid-model"):
                raise
            details = f" ({error.label})" if error.label else ""
            raise invalid(path, f"in {subject}, {error.message}{details}") from None

    def _input(self, value: ir.Value) -> Abstract:
        if not isinstance(value.type, ir.TensorType):
            raise Unsupported("a type other than a tensor")
        if value.shape is None:
            raise Unsupported("no declared rank")
        return Abstract(to_dtype(int(value.type.dtype)), tuple(map(self._size, value.shape)))

    def _size(self, dim: int | ir.SymbolicDim) -> sizes.Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else sizes.variable()
        if dim.value in (None, "", "?", "-1", "None"):
            return sizes.variable()
        return self.sizes.setdefault(str(dim.value), sizes.variable(str(dim.value)))

    def _store(self, value: ir.Value, array: np.ndarray, *, is_initializer: bool) -> None:
        role = role_of(value, array, self.model.content, is_initializer=is_initializer)
        if is_initializer:
            self.stored[value] = array
        if role.is_guess:
            self.guessed.add(str(value.name))
        if role.is_setting and array.size <= LITERAL_LIMIT:
            self.values[value] = literal(array)
        elif role.is_setting and array.tobytes() == array.flat[0].tobytes() * array.size:
            self.values[value] = ops.full(array.shape, array.flat[0])
        else:
            self.values[value] = Abstract(array.dtype, array.shape)
            self.graph.weights[self.values[value]] = Weight(str(value.name), array, role.name)

    def _forget_unused_constants(self) -> None:
        users = self.graph.users()
        kept = self.graph.weights.items()
        self.graph.weights = {v: w for v, w in kept if users[v] or w.role != "constant"}

    def _node(self, node: ir.Node) -> None:
        inputs = [None if value is None else self.values[value] for value in node.inputs]
        if node.op_type == "Constant":
            self._store(node.outputs[0], self._constant(node), is_initializer=False)
        elif self._is_merged_weight(node) and node.inputs[0] in self.stored:
            self._store(node.outputs[0], self.stored[node.inputs[0]], is_initializer=True)
        else:
            results = self._read(node, inputs)
            for value, result in zip_longest(node.outputs, results[: len(node.outputs)]):
                if result is not None:
                    self.values[value] = result
                elif value.uses() or value.is_graph_output():
                    raise Unsupported(f"the extra output {value.name}")

    def _is_merged_weight(self, node: ir.Node) -> bool:
        """PyTorch stores weights of equal value once, and restores each one's name by Identity."""
        from_pytorch = self.model.content.producer_name == "pytorch" and node.op_type == "Identity"
        return from_pytorch and not scope_of(node) and not node.outputs[0].is_graph_output()

    def _stored(self, node: ir.Node, field: str, array: np.ndarray, role: str) -> Abstract:
        value = Abstract(array.dtype, array.shape)
        self.graph.weights[value] = Weight(f"{node.name or node.op_type}.{field}", array, role)
        return value

    def _constant(self, node: ir.Node) -> np.ndarray:
        for name, attribute in node.attributes.items():
            if name == "value" and attribute.type is ir.AttributeType.TENSOR:
                return elements(attribute.as_tensor(), self.model.path)
            if name in _CONSTANT_DTYPES:
                return np.array(attribute.value, _CONSTANT_DTYPES[name])
        raise Unsupported("a value that is not a dense tensor of numbers")

    def _read(self, node: ir.Node, inputs: Sequence[Abstract | None]) -> list[Abstract]:
        operator = support.Operator.of(node, self.model.opsets)
        reader = operator.reader
        assert reader is not None
        support.check_against_schema(node, operator)
        support.check_integer_inputs(operator, inputs)
        exact = any(value and value.dtype == dtypes.F64 for value in inputs)
        keywords = support.keywords(node, operator, reader, self.model.path, exact=exact)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        try:
            reader.signature.bind(*inputs, **keywords)
        except TypeError:
            raise Unsupported(f"{len(inputs)} inputs") from None
        token = table.store.set(partial(self._stored, node))
        try:
            result = reader.function(*inputs, **keywords)
        finally:
            table.store.reset(token)
        results = result if isinstance(result, list) else [result]
        if inputs and inputs[0] and operator.keeps_dtype and results[0].dtype != inputs[0].dtype:
            raise Unsupported(f"an input of type {dtypes.name_of(inputs[0].dtype)}")
        return results
