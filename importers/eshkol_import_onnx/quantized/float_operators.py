"""Each quantised operator of ONNX in float operators, on codes that are not rounded."""

from __future__ import annotations

from collections.abc import Callable
from itertools import count
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops.types import to_dtype

EXPANSIONS: dict[str, Callable[..., Any]] = {}
"""Each takes the builder, the outputs' names, inputs and attributes. False leaves the node."""


def refusal(problem: str) -> EshkolError:
    message = f"the original cannot be run without its rounding, because {problem}"
    hint = "compare the port with the model before it was quantised: --against FILE --tolerance X"
    return EshkolError("reference", message, hint=hint)


class Builder:
    """`loose` gives, for each tensor of codes that is gone, its stand-in and its element type."""

    def __init__(self, inferred: onnx.GraphProto, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.loose: dict[str, tuple[str, int]] = {}
        self.constants: set[str] = set()
        self.types: dict[str, int] = {}
        self.shapes: dict[str, list[int]] = {}
        self.stem, self.opset, self._numbers = "", opset, count()
        self.has_changed = False
        self._learn(inferred)

    def _learn(self, graph: onnx.GraphProto) -> None:
        for value in (*graph.input, *graph.value_info, *graph.output):
            self.types[value.name] = (tensor := value.type.tensor_type).elem_type
            if tensor.HasField("shape"):
                self.shapes[value.name] = [size.dim_value for size in tensor.shape.dim]
        for stored in graph.initializer:
            self.types[stored.name], self.shapes[stored.name] = stored.data_type, list(stored.dims)
        for part in (x.g for node in graph.node for x in node.attribute if x.type == x.GRAPH):
            self._learn(part)

    def node(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{self.stem}/{op_type}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: Any, dtype: str = "float32", output: str = "") -> str:
        return self.node(
            "Constant", output=output, value=numpy_helper.from_array(np.array(value, dtype))
        )

    def type_of(self, *names: str) -> int:
        known = (self.loose[n][1] if n in self.loose else self.types.get(n) for n in names)
        return next(filter(None, known), 0)

    def codes(self, name: str) -> str:
        return self.loose[name][0] if name in self.loose else self.node("Cast", name, to=1)

    def along(self, factor: str, x: str, axis: int | None) -> str:
        """Return a scale or a zero, as floats that broadcast along `axis` of `x`."""
        shape = self.shapes.get(factor)
        if axis is None or shape is None or len(shape) != 1 or shape == [1]:
            return self.codes(factor)
        if axis >= 0 and x not in self.shapes:
            raise refusal(f"the rank of {x} is not known")
        after = len(self.shapes[x]) - axis - 1 if axis >= 0 else -1 - axis
        return self.node("Reshape", self.codes(factor), self.constant([-1, *[1] * after], "int64"))

    def real(self, x: str, scale: str = "", zero: str = "", axis: int | None = None) -> str:
        steps = (
            self.node("Sub", self.codes(x), self.along(zero, x, axis)) if zero else self.codes(x)
        )
        return self.node("Mul", steps, self.along(scale, x, axis)) if scale else steps

    def encode(
        self, output: str, x: str, scale: str, zero: str, dtype: int, axis: int | None = None
    ) -> None:
        element = to_dtype(dtype or TensorProto.UINT8)
        limits: Any = (ml_dtypes.finfo if dtypes.is_float(element) else ml_dtypes.iinfo)(element)
        codes = self.node("Div", self.codes(x), self.along(scale, x, axis))
        codes = self.node("Add", codes, self.along(zero, x, axis)) if zero else codes
        raised = self.node("Max", codes, self.constant(float(limits.min)))
        kept = self.node("Min", raised, self.constant(float(limits.max)))
        self.loose[output] = kept, dtype or TensorProto.UINT8

    def product(self, a: str, a_by: Any, b: str, b_by: Any) -> str:
        return self.node("MatMul", self.real(a, a_by[0], a_by[1], -2), self.real(b, *b_by))

    def finish(self, output: str, y: str, like: str, bias: str = "") -> None:
        y = self.node("Add", y, self.codes(bias)) if bias else y
        self.node("Cast", y, output=output, to=self.type_of(like) or TensorProto.FLOAT)


def _expands(op_type: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return lambda function: EXPANSIONS.setdefault(op_type, function)


def _unblocked(settings: dict[str, Any]) -> int:
    if settings.get("block_size"):
        raise refusal("it quantises an activation in blocks")
    return settings.get("axis", 1)


@_expands("QuantizeLinear")
def _quantize(b: Builder, out: Any, x: str, scale: str, zero: str = "", **settings: Any) -> None:
    dtype = b.type_of(zero) or settings.get("output_dtype", 0)
    b.encode(out[0], x, scale, zero, dtype, _unblocked(settings))


@_expands("DequantizeLinear")
def _dequantize(b: Builder, out: Any, x: str, scale: str, zero: str = "", **settings: Any) -> Any:
    if x not in b.loose:
        return False
    dtype = settings.get("output_dtype") or b.type_of(scale) or TensorProto.FLOAT
    return b.node("Cast", b.real(x, scale, zero, _unblocked(settings)), output=out[0], to=dtype)


@_expands("DynamicQuantizeLinear")
def _dynamic(b: Builder, out: Any, x: str) -> None:
    b.loose[out[0]] = x, TensorProto.UINT8
    b.constant(1, output=out[1])
    b.constant(0, "uint8", out[2])


@_expands("MatMulInteger")
def _matmul(b: Builder, out: Any, x: str, w: str, x_zero: str = "", w_zero: str = "") -> None:
    b.loose[out[0]] = b.product(x, ("", x_zero), w, ("", w_zero)), TensorProto.INT32


@_expands("ConvInteger")
def _conv(
    b: Builder, out: Any, x: str, w: str, x_zero: str = "", w_zero: str = "", **window: Any
) -> None:
    y = b.node("Conv", b.real(x, "", x_zero), b.real(w, "", w_zero, 0), **window)
    b.loose[out[0]] = y, TensorProto.INT32


@_expands("QLinearMatMul")
def _linear_matmul(b: Builder, out: Any, *i: str) -> None:
    b.encode(out[0], b.product(i[0], i[1:3], i[3], i[4:6]), i[6], i[7], b.type_of(i[7]))


@_expands("QLinearConv")
def _linear_conv(b: Builder, out: Any, *i: str, **window: Any) -> None:
    step = b.node("Mul", i[1], i[4])
    bias = [b.real(i[8], step)] if any(i[8:]) else []
    y = b.node("Conv", b.real(i[0], i[1], i[2]), b.real(i[3], i[4], i[5], 0), *bias, **window)
    b.encode(out[0], y, i[6], i[7], b.type_of(i[7]))


@_expands("QGemm")
def _gemm(b: Builder, out: Any, *given: str, alpha: float = 1.0, **flips: int) -> None:
    x, x_scale, x_zero, w, w_scale, w_zero, c, scale, zero = (*given, "", "", "")[:9]
    left, right = (
        b.node("Transpose", b.codes(each)) if flips.get(flip) else each
        for each, flip in ((x, "transA"), (w, "transB"))
    )
    sums = b.product(left, ("", x_zero), right, ("", w_zero))
    sums = b.node("Add", sums, b.codes(c)) if c else sums
    y = b.node("Mul", b.real(sums, x_scale), b.real(w_scale, b.constant(alpha)))
    b.encode(out[0], y, scale, zero, b.type_of(zero)) if scale else b.finish(out[0], y, x_scale)


@_expands("DynamicQuantizeMatMul")
def _dynamic_matmul(b: Builder, out: Any, *given: str) -> None:
    x, w, scale, zero, bias = (*given, "", "")[:5]
    b.finish(out[0], b.product(x, ("", ""), w, (scale, zero)), scale, bias)


@_expands("MatMulIntegerToFloat")
def _matmul_to_float(b: Builder, out: Any, *given: str) -> None:
    x, w, x_scale, w_scale, x_zero, w_zero, bias = (*given, "", "", "")[:7]
    b.finish(out[0], b.product(x, (x_scale, x_zero), w, (w_scale, w_zero)), w_scale, bias)


@_expands("QAttention")
def _attention(b: Builder, out: Any, *given: str, **settings: Any) -> None:
    x, w, bias, x_scale, w_scale, mask, x_zero, w_zero, past = (*given, *[""] * 4)[:9]
    inputs = [b.real(x, x_scale, x_zero), b.real(w, w_scale, w_zero), bias, mask, past]
    b.nodes.append(helper.make_node("Attention", inputs, out, domain="com.microsoft", **settings))


def _binary(op_type: str) -> None:
    @_expands(f"QLinear{op_type}")
    def expand(b: Builder, out: Any, *given: str) -> None:
        y = b.node(op_type, b.real(*given[:3]), b.real(*given[3:6]))  # type: ignore[arg-type]
        zero = (*given, "")[7]
        b.encode(out[0], y, given[6], zero, b.type_of(zero, given[0]))


def _unary(op_type: str) -> None:
    @_expands(f"QLinear{op_type}")
    def expand(b: Builder, out: Any, *given: str, channels_last: int = 0, **settings: Any) -> None:
        x, x_scale, x_zero, scale, zero = (*given, "")[:5]
        if channels_last or (settings.pop("opset", b.opset) < 13) != (b.opset < 13):
            raise refusal(f"its QLinear{op_type} has no float operator with the same axes")
        if op_type == "Softmax":
            scale = b.node("Reciprocal", b.node("Floor", b.node("Reciprocal", scale)))
            settings.setdefault("axis", -1)
        y = b.node(op_type, b.real(x, x_scale, x_zero), **settings)
        b.encode(out[0], y, scale, zero, b.type_of(zero, x))


for _op_type in ("Add", "Mul"):
    _binary(_op_type)
for _op_type in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool"):
    _unary(_op_type)


@_expands("QLinearConcat")
def _concat(b: Builder, out: Any, scale: str, zero: str, *i: str, axis: int) -> None:
    parts = [b.real(i[n], i[n + 1], i[n + 2]) for n in range(0, len(i), 3)]
    b.encode(out[0], b.node("Concat", *parts, axis=axis), scale, zero, b.type_of(zero))


@_expands("QLinearWhere")
def _where(b: Builder, out: Any, test: str, *i: str) -> None:
    y = b.node("Where", test, b.real(i[0], i[1], i[2]), b.real(i[3], i[4], i[5]))
    b.encode(out[0], y, i[6], i[7], b.type_of(i[7]))
