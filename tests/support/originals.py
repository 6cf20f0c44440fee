"""Three small ONNX models of different kinds, in float32 or float16."""

import numpy as np
import onnx

from eshkol_demo import transformer
from support.models import parse

_CONVOLUTIONAL = """(float[n, 3, 8, 8] x) => (float[n, 5] y) <float two = {2}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, stem_w, stem_b)
    b = BatchNormalization<epsilon = 0.001>(a, norm_w, norm_b, norm_mean, norm_var)
    c = Relu(b)
    d = Conv<pads = [1, 1, 1, 1]>(c, inner_w, inner_b)
    e = LeakyRelu<alpha = 0.1>(d)
    f = Conv(e, point_w, point_b)
    g = Add(f, c)
    h = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(g)
    i = Conv(h, gate_w, gate_b)
    j = Sigmoid(i)
    k = Mul(j, two)
    l = Div(h, k)
    m = GlobalAveragePool(l)
    o = Flatten(m)
    p = Gemm<transB = 1>(o, hidden_w, hidden_b)
    q = Tanh(p)
    r = Gemm(q, head_w, head_b)
    y = LogSoftmax<axis = 1>(r)
}"""
_GATED = """(float[n, t, 8] x, float[n, t] mask) => (float[n, 8] y)
    <float eps = {0.0001}, float half = {0.5}, int64[1] last = {2}, int64[1] time = {1}> {
    a = LayerNormalization<epsilon = 0.001>(x, norm_w, norm_b)
    b = MatMul(a, gate_w)
    c = Sigmoid(b)
    d = Mul(b, c)
    e = MatMul(a, up_w)
    f = Mul(d, e)
    g = MatMul(f, down_w)
    h = Mul(g, half)
    i = Add(x, h)
    j = Mul(i, i)
    k = ReduceMean<axes = [2]>(j)
    l = Add(k, eps)
    m = Sqrt(l)
    o = Div(i, m)
    p = MatMul(o, mix_w)
    q = Softmax<axis = 2>(p)
    r = Sub(o, q)
    s = Unsqueeze(mask, last)
    u = Mul(r, s)
    v = ReduceSum<keepdims = 0>(u, time)
    w = ReduceSum<keepdims = 0>(s, time)
    y = Div(v, w)
}"""


def convolutional(random):
    kernels = {
        "stem": (4, 3, 3, 3),
        "inner": (4, 4, 3, 3),
        "point": (4, 4, 1, 1),
        "gate": (4, 4, 1, 1),
    }
    shapes = {f"{name}_w": shape for name, shape in kernels.items()}
    shapes |= {f"{name}_b": (4,) for name in (*kernels, "norm", "hidden")}
    shapes |= {"hidden_w": (4, 4), "head_w": (4, 5), "head_b": (5,), "norm_mean": (4,)}
    around_one = {name: random.uniform(0.5, 1.5, 4).astype("f") for name in ("norm_w", "norm_var")}
    return parse(_CONVOLUTIONAL, **_drawn(shapes, random), **around_one)


def gated(random):
    shapes = {f"{name}_w": (8, 8) for name in ("gate", "up", "down", "mix")} | {"norm_b": (8,)}
    return parse(_GATED, **_drawn(shapes, random), norm_w=random.uniform(0.5, 1.5, 8).astype("f"))


def _drawn(shapes, random):
    return {name: random.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}


ORIGINALS = {"transformer": transformer.build, "convolutional": convolutional, "gated": gated}


def in_float16(model):
    """Turn every float32 tensor, type and cast of a model into float16."""
    single, half, graph = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, model.graph
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for attribute in attributes)]:
        if tensor.data_type == single:
            narrow = onnx.numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(onnx.numpy_helper.from_array(narrow, tensor.name))
    for value in [*graph.input, *graph.output, *graph.value_info]:
        if value.type.tensor_type.elem_type == single:
            value.type.tensor_type.elem_type = half
    for attribute in attributes:
        if (attribute.name, attribute.i) == ("to", single):
            attribute.i = half
    return model
