"""Random small ONNX graphs. ONNX Runtime runs each new node, and one that it refuses is dropped."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from support.random_nodes import RECIPES, Draw

OPSETS = [9, 10, 11, 12, 13, 15, 17, 18, 20, 21, 23]
_NEED_ELEMENTS = ("ArgMax", "ArgMin", "Concat", "Hardmax", "InstanceNormalization", "ReduceMean")
_LARGEST_VALUE, _MOST_ELEMENTS = 100, 2000


def run(model, feed):
    """The graph runs as it is written, without the runtime's rewrites."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return dict(zip((x.name for x in session.get_outputs()), session.run(None, feed), strict=True))


def _described(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


class RandomGraph:
    def __init__(self, seed, count):
        self.random = np.random.default_rng(seed)
        self.opset = int(self.random.choice(OPSETS))
        self.nodes, self.inputs, self.stored, self.feed, self.values = [], [], [], {}, {}
        shape = self.random.integers(1, 6, self.random.integers(1, 5)).tolist()
        self.free = [bool(self.random.integers(2)) for _ in shape]
        declared = [f"n{axis}" if self.free[axis] else size for axis, size in enumerate(shape)]
        for name in ("a", "b"):
            self.values[name] = self.feed[name] = self.random.normal(size=shape).astype("float32")
            self.inputs.append(_described(name, self.feed[name], declared))
        for _ in range(30 * count):
            if len(self.nodes) < count:
                self._try_a_node()

    def model(self, outputs=None):
        read = {name for node in self.nodes for name in node.input}
        ends = [name for name in self.values if name not in read and name not in self.feed]
        described = map(helper.make_empty_tensor_value_info, outputs or ends)
        graph = helper.make_graph(self.nodes, "g", self.inputs, described, self.stored)
        imports = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def other_feed(self):
        """Return inputs with other values, and other sizes where those are free."""
        sizes = zip(self.feed["a"].shape, self.free, strict=True)
        shape = [int(self.random.integers(1, 7)) if free else size for size, free in sizes]
        return self.feed | {n: self.random.normal(size=shape).astype("float32") for n in "ab"}

    def _try_a_node(self):
        lists = self.nodes, self.inputs, self.stored
        lengths, feed = list(map(len, lists)), dict(self.feed)
        try:
            draw = Draw(self.random, self.values, self.opset)
            names = self._add(*RECIPES[self.random.integers(len(RECIPES))](draw))
            results = run(self.model(names), self.feed)
            if all(map(_is_tame, results.values())):
                self.values |= results
                return
        except Exception:  # The recipe does not suit these operands, or this opset.
            pass
        self.feed = feed
        for each, length in zip(lists, lengths, strict=True):
            del each[length:]

    def _add(self, op_type, operands, settings, outputs=1):
        """A setting is an attribute or an input, as the opset has it."""
        schema = onnx.defs.get_schema(op_type, self.opset)
        formal = [each.name for each in schema.inputs]
        settings = {name: value for name, value in settings.items() if value is not None}
        inputs = dict(enumerate(map(self._name, operands)))
        attributes = {k: v for k, v in settings.items() if k in schema.attributes}
        inputs |= {
            formal.index(k): self._name(v) for k, v in settings.items() if k not in attributes
        }
        names = [f"v{len(self.nodes)}_{n}" for n in range(outputs)]
        in_order = [inputs.get(position, "") for position in range(max(inputs) + 1)]
        node = helper.make_node(op_type, in_order, names, **attributes)
        self.nodes.append(self._in_a_branch(node) if self.random.random() < 0.08 else node)
        return names

    def _name(self, value):
        if isinstance(value, str):
            return value
        array = np.asarray(value)
        array = array.astype("float32") if array.dtype == float else array
        name = f"c{len(self.inputs)}_{len(self.stored)}"
        if self.random.random() < 0.15:
            self.feed[name] = array
            self.inputs.append(_described(name, array, array.shape))
        else:
            self.stored.append(numpy_helper.from_array(array, name))
        return name

    def _in_a_branch(self, node):
        sides = {}
        for side in ("then_branch", "else_branch"):
            (copy := onnx.NodeProto()).CopyFrom(node)
            copy.output[:] = [f"{name}_{side}" for name in node.output]
            outputs = map(helper.make_empty_tensor_value_info, copy.output)
            sides[side] = helper.make_graph([copy], side, [], outputs)
        self.feed[test := f"test{len(self.nodes)}"] = np.array(self.random.random() < 0.5)
        self.inputs.append(_described(test, self.feed[test], []))
        return helper.make_node("If", [test], node.output, **sides)


def is_defined(graph, feed):
    """ONNX has no mean of nothing, no join of misfits that are empty, and no pool too wide."""
    inner = [each.attribute[0].g.node[0] if each.op_type == "If" else each for each in graph.nodes]
    read = {x for each in inner if each.op_type in _NEED_ELEMENTS for x in each.input}
    read |= {
        each.output[0].removesuffix("_else_branch") for each in inner if "Pool" in each.op_type
    }
    computed = [*read & graph.values.keys() - feed.keys()]
    return not computed or all(x.size for x in run(graph.model(computed), feed).values())


def _is_tame(array):
    return array.size <= _MOST_ELEMENTS and bool((abs(array.astype(float)) < _LARGEST_VALUE).all())
