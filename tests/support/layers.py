"""One node of any domain, with sizes that may be free, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support.models import assert_same_outputs, export, one_node, port, run_onnxruntime


def node_model(operator, inputs, opset=17, outputs=1, free=None, **attributes):
    """Like `one_node`. `free` names the sizes of the inputs, such as `{3: "batch"}` for each 3."""
    domain, _, op_type = operator.rpartition(".")
    given = {name: value for name, value in attributes.items() if value is not None}
    model, feed = one_node(op_type, inputs, opset, outputs, **given)
    for extra in model.graph.output[3:]:  # ONNX Runtime cannot always infer the type of these.
        extra.type.tensor_type.elem_type = TensorProto.FLOAT
    if domain:
        model.graph.node[0].domain = domain
        model.opset_import.append(helper.make_opsetid(domain, 1))
    for each in model.graph.input:
        for dim in each.type.tensor_type.shape.dim:
            if dim.dim_value in (free or {}):
                dim.dim_param = free[dim.dim_value]
    return model, feed


def feed_of(inputs):
    return {f"in{i}": x for i, x in enumerate(inputs) if isinstance(x, np.ndarray)}


def assert_agrees(original, feeds, folder, opsets=(17,), tolerance=1e-5):
    """The port, and its export at each opset, give what ONNX Runtime gives for the original."""
    model = port(original, folder)
    exports = [export(model, folder, opset=opset) for opset in opsets]
    assert {node.domain for each in exports for node in each.graph.node} <= {""}
    for feed in feeds:
        expected = run_onnxruntime(original, feed)
        assert_same_outputs(model(feed), expected, tolerance)
        for exported in exports:
            assert_same_outputs(run_onnxruntime(exported, feed), expected, tolerance)
    return model


def maybe(random, value):
    return value if random.random() < 0.5 else None


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def seeds(total):
    """The first seed runs always, the next three with the full tests, and the rest in the sweep."""
    marks = [(), *[pytest.mark.full] * 3, *[pytest.mark.exhaustive] * (total - 4)]
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)]
