"""Small, valid inputs for each target, from which the fuzzer starts."""

from __future__ import annotations

import bz2
import gzip
import io
import json
import lzma
import struct
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from eshkol_qllm import qlmw as qlmw_format
from eshkol_tensor_files import codecs

_MATRIX = np.arange(6, dtype="float32").reshape(2, 3)
_CONFIG = dict.fromkeys(["dim", "hidden_dim", "num_heads", "vocab_size", "max_seq_len"], 2) | {
    "num_layers": 2,
    "alphabet": "ab",
    "blocks": [{"scoring": "geodesic", "curvature": -0.5}, {"type": "sparse", "window": 1}],
}


def source() -> Iterator[bytes]:
    yield b"(module m ; why\n  (define (f p [x : (Tensor f32 [n 2])])\n    (linear x p.w :k 1)))\n"
    yield rb"""'(a . b) `(1 ,x ,@y) #(1 2) #u8(0 255) #\a #\x41 #\space #t #false |a\x20;b|"""
    yield rb""""a\n\x41; ~{(+ 1 2)}" #| a #| b |# |# #;(skipped) #0=(a . #0#) {a b}"""
    yield b"1/2 -1.5e-3 #xff #e1.5 #i1/3 #b101 +inf.0 +nan.0 1+2i 1@2"
    yield "(let* ([a 1]\r\n [b 2]) ;; é\r\n (cond [a => b] [else (if a b a)]))".encode("utf-16")


def onnx() -> Iterator[bytes]:
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3]) for name in "xy")
    weights = [
        numpy_helper.from_array(_MATRIX, "w"),
        helper.make_tensor("b", TensorProto.DOUBLE, [3], [1, 2, 3]),
    ]
    graph = helper.make_graph([helper.make_node("Add", ["x", "w"], ["y"])], "g", [x], [y], weights)
    yield helper.make_model(graph).SerializeToString()


def eskm() -> Iterator[bytes]:
    entries = [("w", _MATRIX), ("é", np.zeros(())), ("", np.zeros((0, 2)))]
    yield codecs.encode_eskm(entries)[:-4]
    yield codecs.encode_eskt(_MATRIX)


def qlmw() -> Iterator[bytes]:
    sizes = qlmw_format.Sizes(width=2, layers=2, hidden=1, heads=1, head_width=2)
    ones = {name: np.ones(shape) for name, (_, shape) in sizes.arrays().items()}
    yield (content := qlmw_format.encode(sizes, ones))
    yield gzip.compress(content, compresslevel=0, mtime=0)


def manifest() -> Iterator[bytes]:
    whole = {"file": "dump.bin", "dtype": "float32", "shape": [4, 6]}
    view = whole | {"dtype": "bool", "strides": [1, 4], "offset": 8, "type": "dense"}
    yield json.dumps({"config": _CONFIG, "tensors": {"a": whole, "b": view}}).encode()
    yield b'[tensors.a.b]\nfile = "dump.bin"\ndtype = "i16"\nshape = [2, 0]\noffset = 0\n'
    yield json.dumps({"metadata": {}, "weight_map": {"a": "dump.bin"}}).encode()


def safetensors() -> Iterator[bytes]:
    tensors = {
        "w": {"dtype": "F32", "shape": [2, 1], "data_offsets": [0, 8]},
        "q": {"dtype": "U8", "shape": [2], "data_offsets": [8, 10]},
        "m": {"dtype": "BOOL", "shape": [], "data_offsets": [10, 11]},
        "e": {"dtype": "F8_E4M3", "shape": [0, 3], "data_offsets": [11, 11]},
    }
    for metadata in ({"eshkol.packed": '{"q": ["i4", [3]]}'}, {"qllm": json.dumps(_CONFIG)}):
        header = json.dumps({"__metadata__": metadata, **tensors}).encode()
        yield struct.pack("<Q", len(header)) + header + bytes(11)


def header() -> Iterator[bytes]:
    yield from safetensors()
    tensors = {
        "\n\u00e9\U0001f600": {"dtype": "F16", "shape": [1], "data_offsets": [0, 2]},
        "b": {"dtype": "BF16", "shape": [1, 1], "data_offsets": [2, 4], "note": [-1.5e-7, None]},
        "d": {"dtype": "F64", "shape": [1], "data_offsets": [4, 12]},
    }
    yield struct.pack("<Q", len(text := json.dumps(tensors).encode())) + text + bytes(range(12))


def npz() -> Iterator[bytes]:
    def saved(save: Callable[..., None], *arrays: Any, **named: Any) -> bytes:
        save(file := io.BytesIO(), *arrays, **named)
        return file.getvalue()

    for array in (_MATRIX, _MATRIX.T.astype(">i2"), np.array(["a", "bc"]), np.zeros(2, "i1,f2")):
        yield saved(np.save, array)
    for save in (np.savez, np.savez_compressed):
        yield saved(save, x=_MATRIX, target=np.array(True))


def table() -> Iterator[bytes]:
    rows = b'a,b,target\r\n1,"[1, 2]",x\r\n-2.5e3,"[3]",y\r\n'
    yield b"\0" + rows
    yield b"\0Notes\n\n;a;target\n0;1,5;true\n1;1.000;false\n"
    yield b'\0text\ttarget\n"a\t1\nb"\t2\n'
    yield b'\1{"a": [[1, 2.5]], "target": "x"}\n{"A": "3", "b": null}\n'
    packed = gzip.compress(rows, mtime=0), bz2.compress(rows), lzma.compress(rows, preset=0)
    yield from (bytes([kind]) + content for kind, content in enumerate(packed, 2))


SEEDS = {
    x.__name__: x for x in (source, onnx, eskm, qlmw, manifest, safetensors, header, npz, table)
}
