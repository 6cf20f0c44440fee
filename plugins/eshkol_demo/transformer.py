"""A small transformer classifier in ONNX, named and spelled as PyTorch would export it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS, CLASSES = 32, 64, 32, 4, 2, 2


class _Builder:
    def __init__(self, random: np.random.Generator) -> None:
        self.random = random
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []
        self.scopes: list[str] = []

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        self.scopes.append(name)
        yield
        self.scopes.pop()

    def node(self, op_type: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = "/".join(["", *self.scopes, f"{op_type}_{len(self.nodes)}"])
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        return self.node("Constant", value=numpy_helper.from_array(array))

    def weight(self, name: str, *shape: int, mean: float = 0, spread: float = 0.1) -> str:
        path = ".".join([*self.scopes, name])
        array = self.random.normal(mean, spread, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(array, path))
        return path

    def linear(self, name: str, x: str, inputs: int, outputs: int) -> str:
        with self.scope(name):
            product = self.node("MatMul", x, self.weight("weight", inputs, outputs))
            return self.node("Add", product, self.weight("bias", outputs))

    def norm(self, name: str, x: str) -> str:
        with self.scope(name):
            scale, shift = self.weight("weight", WIDTH, mean=1), self.weight("bias", WIDTH)
            return self.node("LayerNormalization", x, scale, shift)

    def embeddings(self, tokens: str) -> str:
        length = self.node("Gather", self.node("Shape", tokens), 1)
        positions = self.node("Range", 0, length, 1)
        return self.node(
            "Add",
            self.node("Gather", self.weight("tokens", VOCABULARY, WIDTH), tokens),
            self.node("Gather", self.weight("positions", POSITIONS, WIDTH), positions),
        )

    def attention(self, x: str, mask: str) -> str:
        def heads(name: str, order: list[int]) -> str:
            split = self.node("Reshape", self.linear(name, x, WIDTH, WIDTH), [0, 0, HEADS, -1])
            return self.node("Transpose", split, perm=order)

        scores = self.node("MatMul", heads("query", [0, 2, 1, 3]), heads("key", [0, 2, 3, 1]))
        scores = self.node("Add", self.node("Mul", scores, (WIDTH / HEADS) ** -0.5), mask)
        mixed = self.node("MatMul", self.node("Softmax", scores), heads("value", [0, 2, 1, 3]))
        joined = self.node(
            "Reshape", self.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, WIDTH]
        )
        return self.linear("output", joined, WIDTH, WIDTH)

    def gelu(self, x: str) -> str:
        gate = self.node("Add", self.node("Erf", self.node("Div", x, 2**0.5)), 1.0)
        return self.node("Mul", self.node("Mul", x, gate), 0.5)

    def layer(self, x: str, mask: str) -> str:
        with self.scope("attention"):
            attended = self.attention(x, mask)
        x = self.norm("attention_norm", self.node("Add", x, attended))
        hidden = self.gelu(self.linear("up", x, WIDTH, 2 * WIDTH))
        return self.norm("norm", self.node("Add", x, self.linear("down", hidden, 2 * WIDTH, WIDTH)))

    def classifier(self, tokens: str, present: str) -> str:
        padding = self.node("Sub", 1.0, self.node("Cast", present, to=TensorProto.FLOAT))
        mask = self.node("Unsqueeze", self.node("Mul", padding, -10000.0), [1, 2])
        with self.scope("embeddings"):
            x = self.embeddings(tokens)
        for index in range(LAYERS):
            with self.scope(f"layer.{index}"):
                x = self.layer(x, mask)
        return self.linear("classifier", self.node("Gather", x, 0, axis=1), WIDTH, CLASSES)


def build(random: np.random.Generator) -> onnx.ModelProto:
    builder, names = _Builder(random), ("input_ids", "attention_mask")
    logits = helper.make_node("Identity", [builder.classifier(*names)], ["logits"])
    graph = helper.make_graph(
        [*builder.nodes, logits],
        "tiny",
        [helper.make_tensor_value_info(n, TensorProto.INT64, ["batch", "sequence"]) for n in names],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", CLASSES])],
        builder.weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
