"""How the time of an import grows with the graph, beside ONNX Runtime's time to load it.

    python benchmarks/import_time.py

An import is timed from the file to a model that is ready to run, its source read back.
"""

from __future__ import annotations

import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import eshkol_port

COUNTS = (2500, 5000, 10000, 20000)
WIDTH = 8


class Graph:
    def __init__(self, width: int) -> None:
        self.width = width
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.random = random.Random(0)

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op_type, inputs, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def stored(self, array: np.ndarray) -> str:
        self.weights.append(numpy_helper.from_array(array, f"val_{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape: int) -> str:
        numbers = np.random.default_rng(len(self.weights)).normal(size=shape)
        return self.stored(numbers.astype("float32"))

    def linear(self, x: str) -> str:
        return self.node(
            "Add",
            self.node("MatMul", x, self.weight(self.width, self.width)),
            self.weight(self.width),
        )


def transformer(g: Graph, earlier: list[str]) -> str:
    """Equal layers, which fold."""

    def heads(*order: int) -> str:
        split = g.node("Reshape", g.linear(x), g.stored(np.array([0, 0, 2, -1])))
        return g.node("Transpose", split, perm=order)

    x = earlier[-1]
    shares = g.node("Softmax", g.node("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)))
    mixed = g.node("Transpose", g.node("MatMul", shares, heads(0, 2, 1, 3)), perm=[0, 2, 1, 3])
    x = g.node("Add", x, g.linear(g.node("Reshape", mixed, g.stored(np.array([0, 0, -1])))))
    x = g.node("Add", x, g.linear(g.node("Relu", g.linear(x))))
    return g.node("LayerNormalization", x, g.weight(g.width), g.weight(g.width))


def tangle(g: Graph, earlier: list[str]) -> str:
    """Random ops on values from near and far, so that little folds."""
    x, other = earlier[-1], g.random.choice(earlier[-g.random.choice((3, 3, 30, 3000)) :])
    op_type = g.random.choice(("MatMul", "Tanh", "Relu", "Sigmoid", "Add", "Sub", "Mul"))
    if op_type == "MatMul":
        return g.linear(x)
    return g.node(op_type, x, *[other] * (op_type in ("Add", "Sub", "Mul")))


def build(
    step: Callable[[Graph, list[str]], str], count: int, width: int = WIDTH
) -> onnx.ModelProto:
    g, values = Graph(width), ["x"]
    while len(g.nodes) < count:
        values.append(step(g, values))
    x, y = (helper.make_tensor_value_info(v, 1, ["b", "t", width]) for v in ("x", values[-1]))
    graph = helper.make_graph(g.nodes, "g", [x], [y], g.weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def seconds(action: Callable[[Path], object], path: Path) -> float:
    start = time.process_time()
    action(path)
    return time.process_time() - start


def load(path: Path) -> object:
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


if __name__ == "__main__":
    print("| Graph | Nodes | Import | For each node | Times ONNX Runtime's load |")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(build(transformer, 100), path)
        eshkol_port.import_model(path)  # That loads the library.
        for step in (transformer, tangle):
            for count in COUNTS:
                onnx.save(build(step, count), path)
                ours, theirs = (seconds(each, path) for each in (eshkol_port.import_model, load))
                figures = f"{ours:.1f} s | {1000 * ours / count:.2f} ms | {ours / theirs:.1f}"
                print(f"| {step.__name__} | {count:,} | {figures} |", flush=True)
