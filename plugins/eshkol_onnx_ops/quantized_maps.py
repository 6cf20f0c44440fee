"""ONNX Runtime's QLinear operators that are a float operator between two conversions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from eshkol_lang import ops
from eshkol_lang.ops.quantization import dequantize, quantize
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.table import reader_for, reads

Optional = Abstract | None
Ints = Sequence[int] | None

_POOLING_OPSET = 19


def _like(x: Abstract, values: Abstract, scale: Abstract, zero: Optional) -> Abstract:
    """Return `values` as codes of the same dtype as `x`."""
    return quantize(values, scale, zero, dtype=x.dtype if zero is None else None)


def _as_standard(op_type: str, opset: int, x: Abstract, **attributes: Any) -> Abstract:
    reader = reader_for(op_type, opset)
    assert reader is not None
    given = schemas.defaults(op_type, opset) | attributes | {"opset": opset, "outputs": 1}
    result = reader.function(
        x, **{name: value for name, value in given.items() if name in reader.signature.parameters}
    )
    return result[0] if isinstance(result, list) else result


def _binary_row(op_type: str, combine: Callable[[Abstract, Abstract], Abstract]) -> None:
    @reads(f"com.microsoft.{op_type}", fixed=(1, 4, 6))
    def read(
        a: Abstract,
        a_scale: Abstract,
        a_zero: Optional,
        b: Abstract,
        b_scale: Abstract,
        b_zero: Optional,
        scale: Abstract,
        zero: Optional = None,
    ) -> Abstract:
        values = combine(dequantize(a, a_scale, a_zero), dequantize(b, b_scale, b_zero))
        return _like(a, values, scale, zero)


_binary_row("QLinearAdd", ops.add)
_binary_row("QLinearMul", ops.multiply)


def _mapped(
    function: Callable[[Abstract], Abstract],
    x: Abstract,
    x_scale: Abstract,
    x_zero: Optional,
    scale: Abstract,
    zero: Optional = None,
) -> Abstract:
    return _like(x, function(dequantize(x, x_scale, x_zero)), scale, zero)


def _unary(op_type: str) -> Callable[[Callable[..., Abstract]], Callable[..., Abstract]]:
    return reads(f"com.microsoft.{op_type}", fixed=(1, 3))


def _five(inputs: Sequence[Any]) -> Sequence[Any]:
    rules.require(len(inputs) in (4, 5), "has too many or too few inputs")
    return [*inputs, None][:5]


@_unary("QLinearSigmoid")
def _read_sigmoid(*inputs: Any) -> Abstract:
    return _mapped(ops.sigmoid, *_five(inputs))


@_unary("QLinearLeakyRelu")
def _read_leaky_relu(*inputs: Any, alpha: float = 0.01) -> Abstract:
    return _mapped(lambda x: ops.leaky_relu(x, alpha=alpha), *_five(inputs))


@_unary("QLinearSoftmax")
def _read_softmax(*inputs: Any, opset: int, axis: int = -1) -> Abstract:
    """The runtime counts a whole number of steps from 0 to 1, whatever the scale.

    `opset` is an attribute of its own, which says what Softmax it means.
    """
    x, x_scale, x_zero, scale, zero = _five(inputs)
    whole = ops.divide(1, ops.floor(ops.divide(1, scale)))
    return _like(
        x,
        _as_standard("Softmax", opset, dequantize(x, x_scale, x_zero), axis=axis),
        whole,
        zero,
    )


def _channels_first(
    function: Callable[[Abstract], Abstract], channels_last: int
) -> Callable[[Abstract], Abstract]:
    def moved(x: Abstract) -> Abstract:
        y = function(ops.permute(x, [0, x.ndim - 1, *range(1, x.ndim - 1)]))
        return ops.permute(y, [0, *range(2, x.ndim), 1])

    return moved if channels_last else function


@_unary("QLinearGlobalAveragePool")
def _read_global_pool(*inputs: Any, channels_last: int = 0) -> Abstract:
    def pool(x: Abstract) -> Abstract:
        return _as_standard("GlobalAveragePool", _POOLING_OPSET, x)

    return _mapped(_channels_first(pool, channels_last), *_five(inputs))


@_unary("QLinearAveragePool")
def _read_pool(
    *inputs: Any,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Ints = None,
    strides: Ints = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
) -> Abstract:
    window = {"kernel_shape": kernel_shape, "auto_pad": auto_pad, "pads": pads, "strides": strides}
    counting = {"ceil_mode": ceil_mode, "count_include_pad": count_include_pad}

    def pool(x: Abstract) -> Abstract:
        return _as_standard("AveragePool", _POOLING_OPSET, x, **window, **counting)

    return _mapped(_channels_first(pool, channels_last), *_five(inputs))


# Its inputs come in threes, of any number. The importer finds the later scales by their use.
@reads("com.microsoft.QLinearConcat", fixed=(0,))
def _read_concat(scale: Abstract, zero: Abstract, *parts: Abstract, axis: int) -> Abstract:
    rules.require(parts and len(parts) % 3 == 0, "needs a scale and a zero point for each input")
    values = [dequantize(*parts[start : start + 3]) for start in range(0, len(parts), 3)]
    return quantize(ops.concat(values, axis), scale, zero)


@reads("com.microsoft.QLinearWhere", fixed=(2, 5, 7))
def _read_where(test: Abstract, *inputs: Abstract) -> Abstract:
    rules.require(len(inputs) == 8, "has too many or too few inputs")
    chosen = ops.where(test, dequantize(*inputs[:3]), dequantize(*inputs[3:6]))
    return quantize(chosen, *inputs[6:])
