"""ONNX graphs, written as arithmetic on their values."""

import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Value:
    graph: "Builder"
    name: str

    def __add__(self, other):
        return self.graph.Add(self, other)

    def __sub__(self, other):
        return self.graph.Sub(self, other)

    def __rsub__(self, other):
        return self.graph.Sub(other, self)

    def __mul__(self, other):
        return self.graph.Mul(self, other)

    def __truediv__(self, other):
        return self.graph.Div(self, other)

    def __matmul__(self, other):
        return self.graph.MatMul(self, other)


class Builder:
    """Each operator is a method. An operand that is no `Value` becomes a constant."""

    def __init__(self, seed=0):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.weights, self.inputs = [], [], {}

    def __getattr__(self, op_type):
        def node(*operands, outputs=None, **attributes):
            names = [(x if isinstance(x, Value) else self.constant(x)).name for x in operands]
            results = [f"v{len(self.nodes)}_{i}" for i in range(outputs or 1)]
            self.nodes.append(helper.make_node(op_type, names, results, **attributes))
            values = [Value(self, name) for name in results]
            return values if outputs else values[0]

        return node

    def constant(self, numbers):
        array = np.asarray(numbers)
        array = array.astype("float32") if array.dtype == float else array
        return self.Constant(value=numpy_helper.from_array(array))

    def input(self, name, *shape, dtype="float32"):
        self.inputs[name] = np.dtype(dtype), shape
        return Value(self, name)

    def weight(self, *shape, name=None, array=None):
        array = self.numbers.normal(0, 0.4, shape).astype("float32") if array is None else array
        self.weights.append(numpy_helper.from_array(array, name or f"val_{len(self.weights)}"))
        return Value(self, self.weights[-1].name)

    def linear(self, x, inputs, outputs, name=None):
        weight = self.weight(inputs, outputs, name=name and f"{name}.weight")
        return x @ weight + self.weight(outputs, name=name and f"{name}.bias")

    def size(self, x, axis):
        return self.Gather(self.Shape(x), axis)

    def sizes(self, *sizes):
        parts = (self.Unsqueeze(s, [0]) if isinstance(s, Value) else [s] for s in sizes)
        return self.Concat(*parts, axis=0)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def model(self, *outputs, **named):
        named = {f"out{i}": x for i, x in enumerate(outputs)} | named
        last = [helper.make_node("Identity", [x.name], [name]) for name, x in named.items()]
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (dtype, shape) in self.inputs.items()
        ]
        results = [*map(helper.make_empty_tensor_value_info, named)]
        graph = helper.make_graph([*self.nodes, *last], "g", inputs, results, self.weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def feed(self, **sizes):
        """Return seeded inputs. Integers and booleans are zeros and ones."""
        found = {}
        for name, (dtype, shape) in self.inputs.items():
            x = self.numbers.normal(size=[sizes.get(size, size) for size in shape])
            found[name] = np.asarray(x if dtype.kind == "f" else x > -0.3).astype(dtype)
        return found
