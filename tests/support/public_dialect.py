"""The tensor procedures of the public Eshkol compiler, in NumPy, and as narrow as its documents.

They refuse whatever this project's own versions allow beyond that. They also compile nothing.
"""

import numpy as np
from ml_dtypes import bfloat16

from eshkol_lang.data import Tensor, make_list
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.evaluator.scope import Cell
from eshkol_lang.interpreter import Interpreter, read_file
from eshkol_port import registry


def typed(*kinds):
    """Check each argument: `t` is a tensor, a digit one of that rank, `n` a count, `f` a float."""

    def fits(kind, value):
        if isinstance(value, np.ndarray):
            return kind in ("t", value.ndim) and value.dtype == np.float64
        return {"n": type(value) is int and value >= 0, "f": type(value) is float}.get(kind, False)

    def wrap(function):
        def checked(*arguments):
            assert len(arguments) == len(kinds), arguments
            assert all(map(fits, kinds, arguments)), (kinds, arguments)
            return function(*arguments)

        return checked

    return wrap


def sizes(shape):
    assert all(type(size) is int and size > 0 for size in shape), shape
    return list(shape)


def alike(function):
    def checked(a, b):
        assert a.shape == b.shape
        return function(a, b)

    return typed("t", "t")(checked)


def reduction(function):
    return lambda x, *axis: typed(2, "n")(function)(x, *axis) if axis else float(function(x))


def embedding(indices, table):
    if not ((indices >= 0) & (indices < len(table)) & (indices % 1 == 0)).all():
        raise IndexError(indices)
    return table[indices.astype(int)]


def softmax(x, axis):
    shares = np.exp(x - x.max(axis, keepdims=True))
    return shares / shares.sum(axis, keepdims=True)


def layer_norm(x, gamma, beta, eps):
    assert {np.shape(gamma), np.shape(beta)} <= {(), x.shape[-1:]}
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + eps) * gamma + beta


def batch_matmul(a, b):
    assert len(a) == len(b)
    return a @ b


def tensor(*numbers):
    assert all(type(number) is float for number in numbers)  # Integers might be read as a shape.
    return np.array(numbers)


def concatenate(axis, *parts):
    return typed("n", *"t" * len(parts))(lambda *_: np.concatenate(parts, axis))(axis, *parts)


def cast(x, name):
    dtype = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": float}[name.name]
    return x.astype(dtype).astype(float)


UNARY = {
    **{f"tensor-{name}": getattr(np, name) for name in ("abs", "exp", "log", "sqrt", "sin", "cos")},
    "tensor-neg": np.negative,
    "tensor-length": np.size,
    "tensor-shape": lambda x: make_list(x.shape),
    "flatten": np.ravel,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "leaky-relu": lambda x: np.maximum(x, 0.01 * x),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
}
BROADCASTING = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide}
PROCEDURES = {
    **{name: typed("t")(function) for name, function in UNARY.items()},
    **{f"tensor-{name}": typed("t", "t")(function) for name, function in BROADCASTING.items()},
    **{f"tensor-{name}": alike(getattr(np, name)) for name in ("maximum", "minimum")},
    **{f"tensor-{name}": reduction(getattr(np, name)) for name in ("sum", "mean", "max", "min")},
    **{name: typed("n")(getattr(np, name)) for name in ("zeros", "ones", "eye")},
    "tensor-pow": alike(np.power),
    "tensor-scale": typed("t", "f")(np.multiply),
    "tensor-cast": cast,
    "tensor": tensor,
    "arange": typed("n")(lambda count: np.arange(float(count))),
    "make-tensor": lambda shape, fill: typed("f")(lambda _: np.full(sizes(shape), fill))(fill),
    "reshape": lambda x, shape: typed("t")(lambda _: x.reshape(sizes(shape)))(x),
    "transpose": typed(2)(np.transpose),
    "concatenate": concatenate,
    "matmul": typed(2, 2)(np.matmul),
    "batch-matmul": typed(3, 3)(batch_matmul),
    "embedding": typed(1, 2)(embedding),
    "softmax": typed("t", "n")(softmax),
    "layer-norm": layer_norm,
    "vref": typed("t", "n")(lambda x, index: x.item(index)),
    "tensor-get": typed(2, "n", "n")(lambda x, *indices: x.item(indices)),
    "tensor-set!": typed(1, "n", "f")(np.put),
}


def lifted(function):
    def call(*arguments):
        with np.errstate(all="ignore"):
            result = function(*(x.array if isinstance(x, Tensor) else x for x in arguments))
        return Tensor(result) if isinstance(result, np.ndarray) else result

    return call


LIBRARY = Library()
for name, function in PROCEDURES.items():
    LIBRARY.define(name)(lifted(function))


def run_portable(folder, feed, *, narrow=True):
    """Return an export's outputs in a list. Unless `narrow`, it runs on our own procedures."""
    interpreter = Interpreter(registry.installed(), allow=["files"])
    module = interpreter.new_module(source := read_file(folder / "model.esk"))
    if narrow:
        module.adopt({name: Cell(name, module, value) for name, value in LIBRARY.items()})
    interpreter.run(source, module)
    weights = machine.call(module.own["load-weights"].value, str(folder / "weights.eskm"))
    inputs = [Tensor(np.atleast_1d(x).astype(float)) for x in feed.values()]
    result = machine.call(module.own["forward"].value, weights, *inputs)
    return [np.asarray(y.array) for y in ([result] if isinstance(result, Tensor) else result)]
