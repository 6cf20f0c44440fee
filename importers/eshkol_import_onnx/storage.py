"""The tensors that a model stores: which become weights, and which numbers in the source."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.loading import OnnxModel
from eshkol_import_onnx.roles import SETTING, Role, role_of
from eshkol_import_onnx.scopes import scope_of
from eshkol_import_onnx.tensors import elements
from eshkol_lang import ops
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.ops.inference import LITERAL_LIMIT
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_onnx_ops.table import Unsupported
from eshkol_port.porting.paths import is_anonymous, made_up

_CONSTANTS = {
    "value": (ir.AttributeType.TENSOR, None),
    "value_float": (ir.AttributeType.FLOAT, dtypes.F32),
    "value_floats": (ir.AttributeType.FLOATS, dtypes.F32),
    "value_int": (ir.AttributeType.INT, dtypes.I64),
    "value_ints": (ir.AttributeType.INTS, dtypes.I64),
    "value_string": (ir.AttributeType.STRING, dtypes.STRING),
    "value_strings": (ir.AttributeType.STRINGS, dtypes.STRING),
}


class Storage:
    """A loop's body is translated more than once, but each of its weights is made once.

    `guessed` are the names of the weights whose role is a guess.
    """

    def __init__(self, model: OnnxModel, graph: Graph) -> None:
        self.model, self.graph = model, graph
        self.guessed: set[str] = set()
        self._arrays: dict[ir.Value, np.ndarray] = {}
        self._weights: dict[Hashable, Abstract] = {}
        self._names: set[str] = set()
        stored = model.content.graph.initializers.items()
        self._serials = made_up(
            {name: len(x.const_value.shape) for name, x in stored if x.const_value}
        )

    def initializer(self, value: ir.Value) -> Abstract:
        if value not in self._arrays:
            assert value.const_value is not None
            self._arrays[value] = elements(value.const_value, self.model.path)
        return self._stored(value, self._arrays[value], is_initializer=True)

    def constant(self, node: ir.Node, *, may_train: bool) -> Abstract:
        rules.require(len(node.attributes) == 1, "needs exactly one value")
        ((name, attribute),) = node.attributes.items()
        kind, dtype = _CONSTANTS.get(name, (None, None))
        rules.require(attribute.type is kind, f"cannot take such an attribute as its {name}")
        if isinstance(value := attribute.value, bytes):
            raise Unsupported("a string that is not UTF-8")
        array = elements(value, self.model.path) if dtype is None else np.array(value, dtype)
        if may_train:
            return self._stored(node.outputs[0], array, is_initializer=False)
        return self._in_role(node.outputs[0], str(node.outputs[0].name), array, SETTING)

    def merged_weight(self, node: ir.Node) -> Abstract | None:
        """PyTorch stores weights of equal value once, and restores each one's name by Identity."""
        from_pytorch = self.model.content.producer_name == "pytorch" and node.op_type == "Identity"
        if not from_pytorch or scope_of(node) or node.outputs[0].is_graph_output():
            return None
        if (array := self._arrays.get(node.inputs[0])) is None:  # type: ignore[arg-type]
            return None
        return self._stored(node.outputs[0], array, is_initializer=True)

    def attribute(self, node: ir.Node, field: str, array: np.ndarray, role: str) -> Abstract:
        return self._in_role(
            (node, field), f"{node.name or node.op_type}.{field}", array, Role(role)
        )

    def forget_unused_constants(self) -> None:
        users, weights = self.graph.users(), self.graph.weights
        for value in [v for v, w in weights.items() if not users[v] and w.role == "constant"]:
            del weights[value]

    def _stored(self, value: ir.Value, array: np.ndarray, *, is_initializer: bool) -> Abstract:
        name = str(value.name)
        telling = "" if name in self._serials or is_anonymous(name) else name
        role = role_of(value, telling, array, self.model.content, is_initializer=is_initializer)
        return self._in_role(value, name, array, role)

    def _in_role(self, key: Hashable, name: str, array: np.ndarray, role: Role) -> Abstract:
        if array.dtype == dtypes.STRING or (role.is_setting and array.size <= LITERAL_LIMIT):
            return literal(array)
        if role.is_setting and array.tobytes() == array.flat[0].tobytes() * array.size:
            return ops.full(array.shape, array.flat[0])
        if key not in self._weights:
            while name in self._names:  # Two subgraphs may use one name.
                name += "_"
            self._names.add(name)
            self.guessed |= {name} if role.is_guess else set()
            self._weights[key] = Abstract(array.dtype, array.shape)
            self.graph.weights[self._weights[key]] = Weight(name, array, role.name)
        return self._weights[key]
