"""Quantised models for tests. The larger ones come from ONNX Runtime's own quantisers."""

import logging
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from eshkol_import_onnx import runtime
from eshkol_lang.tensors import dtypes
from support.models import normal, parse


class Input:
    """An array that the model is fed. Its first `free` sizes are left free."""

    def __init__(self, array, free=0):
        self.array, self.free = np.asarray(array), free


def node_model(operator, operands, opset=21, outputs=1, **attributes):
    """Return a model of one node, and its feed. What is not an `Input` is stored."""
    domain, _, op_type = operator.rpartition(".")
    names = ["" if x is None else f"in{i}" for i, x in enumerate(operands)]
    fed = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, Input)}
    results = [f"out{i}" for i in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.array.dtype),
                [*(f"n{axis}" for axis in range(x.free)), *x.array.shape[x.free :]],
            )
            for name, x in fed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, operands, strict=True)
            if name and name not in fed
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=imports, ir_version=10)
    return model, {name: x.array for name, x in fed.items()}


def run_as_written(model, feed):
    """ONNX Runtime without its rewrites, some of which round activations."""
    return runtime.run(runtime.open_session(model.SerializeToString(), Path("model")), feed)


def codes(name, *shape, seed=0, most=None):
    """Return random codes. With `most`, int8 stays where no processor's products overflow."""
    dtype = dtypes.BY_NAME[name]
    random = np.random.default_rng([seed, *shape])
    if dtypes.is_float(dtype):
        return random.normal(size=shape).astype(dtype)
    count = 2 ** min(dtypes.width(dtype), 16)
    least = -count // 2 if name[0] == "i" else 0
    return random.integers(*((-most, most) if most else (least, least + count)), shape).astype(
        dtype
    )


def scales(*shape, seed=0, dtype="float32"):
    return np.random.default_rng([seed, *shape]).uniform(0.01, 0.03, shape).astype(dtype)


def convolutional():
    return parse(
        """(float[n,3,8,8] x) => (float[n,5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, first_weight, first_bias)
            b = Relu(a)
            c = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            d = Conv<pads = [1, 1, 1, 1], group = 2>(c, second_weight, second_bias)
            e = Add(d, c)
            f = Sigmoid(e)
            g = Mul(f, e)
            p = Pad(g, widths)
            h = GlobalAveragePool(p)
            i = Flatten(h)
            y = Gemm<transB = 1>(i, head_weight, head_bias)
        }""",
        first_weight=normal(4, 3, 3, 3) / 4,
        first_bias=normal(4),
        second_weight=normal(4, 2, 3, 3) / 4,
        second_bias=normal(4, seed=1),
        widths=[0, 0, 1, 0, 0, 0, 0, 1],
        head_weight=normal(5, 4),
        head_bias=normal(5),
    )


def residual(width=64):
    weights = {f"{name}_weight": normal(width, width, seed=ord(name)) / 8 for name in "abc"}
    return parse(
        f"""(int64[n,length] ids) => (float[n,length,{width}] y) {{
            x = Gather(table, ids)
            p = MatMul(x, a_weight)
            q = Add(p, a_bias)
            r = Tanh(q)
            s = MatMul(r, b_weight)
            t = Add(s, x)
            u = Softmax(t)
            v = Mul(u, t)
            y = MatMul(v, c_weight)
        }}""",
        table=normal(20, width),
        a_bias=normal(width),
        **weights,
    )


def quantize(model, path, method, feed=None, **options):
    """`method` is "dynamic", "QDQ", "QOperator" or "4-bit". A static one calibrates on `feed`."""
    from onnxruntime import quantization as tools
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    class Once(tools.CalibrationDataReader):
        feeds = iter([feed])

        def get_next(self):
            return next(self.feeds, None)

    logging.disable(logging.WARNING)
    try:
        if method == "dynamic":
            tools.quantize_dynamic(model, path, **options)
        elif method == "4-bit":
            quantizer = MatMulNBitsQuantizer(model, block_size=32, **options)
            quantizer.process()
            onnx.save(quantizer.model.model, path)
        else:
            tools.quantize_static(model, path, Once(), tools.QuantFormat[method], **options)
    finally:
        logging.disable(logging.NOTSET)
    return path
