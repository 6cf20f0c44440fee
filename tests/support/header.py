"""`eshkol_qllm.h` through ctypes, declared apart from the product's own binding."""

import ctypes
import json
from ctypes import c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors

HEADER = Path(__file__).parents[2] / "qllm" / "eshkol_qllm" / "eshkol_qllm.h"
BF16 = np.dtype(ml_dtypes.bfloat16).name
QLLM_DTYPES = ["float32", "float16", "int32", "int16", "int8", "uint8", "bool", "complex64", BF16]
DTYPES = {name: number for number, name in enumerate(QLLM_DTYPES)} | {"float64": 64, "int64": 65}
ODD_NAMES = ["", 'a"b\\c/d', "\b\f\n\r\t\x01\x7f", "é€😀", "{"]
Sizes = c_size_t * 16


def fields(kind, names):
    return [(name, kind) for name in names.split()]


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("dtype", c_int),
        ("is_sparse", c_int),
        ("dims", c_size_t),
        ("shape", Sizes),
        ("strides", Sizes),
        ("capacity", c_size_t),
    )


class Block(ctypes.Structure):
    _fields_ = (
        *fields(c_int, "type scoring activation ff_type"),
        *fields(c_size_t, "hidden_dim num_heads"),
        *fields(c_float, "dropout_rate curvature"),
        *fields(c_bool, "causal pre_norm unprojected additive_weights ff_bias"),
        *fields(c_size_t, "window kan_grid"),
    )


class Config(ctypes.Structure):
    _fields_ = (
        *fields(c_size_t, "dim num_layers vocab_size max_seq_len"),
        ("positional_encoding", c_int),
        *fields(c_bool, "final_norm tied_output"),
        ("alphabet", c_char_p),
        ("block", Block),
        ("blocks", ctypes.POINTER(Block)),
    )


def describe(key, array, **changes):
    """Describe `array` with the least capacity that holds it, then change any fields."""
    strides = [stride // array.itemsize for stride in array.strides]
    last = sum((size - 1) * stride for size, stride in zip(array.shape, strides, strict=True))
    tensor = Tensor(key.encode(), array.ctypes.data, DTYPES[array.dtype.name], 0, array.ndim)
    tensor.shape, tensor.strides, tensor.capacity = array.shape, tuple(strides), last + 1
    tensor.array = array  # Keeps the memory alive.
    for field, value in changes.items():
        setattr(tensor, field, value)
    return tensor


class File:
    """One path, through the header. `write` and `read` return its message, or None."""

    def __init__(self, library, path):
        self.library, self.path = library, path

    def write(self, *tensors, config=None, **arrays):
        pointer = config and ctypes.byref(config)
        return self._call(self.library.write_file, [pointer], tensors, arrays)

    def read(self, *tensors, **arrays):
        return self._call(self.library.read_file, [], tensors, arrays)

    def _call(self, function, more, tensors, arrays):
        tensors = [*tensors, *(describe(name, array) for name, array in arrays.items())]
        listed = (Tensor * len(tensors))(*tensors)
        message = function(bytes(self.path), *more, listed, c_size_t(len(tensors)))
        return message and message.decode()

    def forge(self, header, data=b""):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        self.path.write_bytes(len(text).to_bytes(8, "little") + text + data)

    def header(self):
        content = self.path.read_bytes()
        return content[8 : 8 + int.from_bytes(content[:8], "little")]

    def config(self, **options):
        with safetensors.safe_open(self.path, "numpy") as opened:
            return json.loads(opened.metadata()["qllm"], **options)


def any_bits(rng, dtype, shape):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = rng.integers(2 if dtype == "bool" else 256, size=count, dtype="uint8")
    return raw.view(dtype).reshape(shape)
