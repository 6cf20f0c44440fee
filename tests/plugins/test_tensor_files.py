import json
import struct
import zlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from eshkol_lang.data import NIL
from eshkol_lang.errors import EshkolError
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.writer import display
from eshkol_port.registry import installed
from eshkol_tensor_files import codecs
from support.models import SHARED, needs_shared

FIXTURES = SHARED / "eshkol" / "fixtures"
MODEL = codecs.encode_eskm([("w", np.eye(2))])


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jax.enable_x64(True):
        yield Interpreter(installed(), allow=["files"]).evaluate


@needs_shared
@pytest.mark.parametrize("name", ["mlp", "edge", "empty"])
def test_a_model_of_the_public_compiler_loads_and_saves_to_the_same_bytes(name, run, tmp_path):
    original = (FIXTURES / f"{name}.eskm").read_bytes()
    (tmp_path / "in").write_bytes(original)
    loaded = run('(let ([entries (model-load "in")]) (model-save "out" entries) entries)')
    expected = json.loads((FIXTURES / f"{name}.json").read_text("utf-8"))["tensors"]
    for pair, entry in zip(loaded, expected, strict=True):
        assert pair.car == entry["name"]
        values = np.array(entry["values"], float).reshape(entry["shape"])
        assert_array_equal(pair.cdr.array, values, strict=True)
    assert (tmp_path / "out").read_bytes() == original


@needs_shared
def test_a_tensor_is_saved_as_the_public_compiler_saves_it(run, tmp_path):
    loaded = run('(tensor-save "m" #(#(1.5 -2 3.25) #(4 0.1 -6))) (tensor-load "m")')
    assert display(loaded) == "#((1.5 -2 3.25) (4 0.1 -6))"
    assert (tmp_path / "m").read_bytes() == (FIXTURES / "matrix.eskt").read_bytes()


def test_a_tensor_loads_from_a_model_that_holds_just_one(run, tmp_path):
    (tmp_path / "m").write_bytes(MODEL)
    assert display(run('(tensor-load "m")')) == "#((1 0) (0 1))"


def sealed(body):
    return body + struct.pack("<I", zlib.crc32(body))


def damaged_files():
    body, tensor = MODEL[:-4], codecs.encode_eskt(np.eye(2))
    yield from (whole[:length] for whole in (MODEL, tensor) for length in range(len(whole)))
    yield from (sealed(body[:length]) for length in range(len(body)))
    yield from (sealed(body + b"\0"), body + b"\0\0\0\0")
    for offset in (4, 8, 16, 21, 25, 29):  # the version, the count, a name, a rank and a size
        yield sealed(body[:offset] + b"\xff" * 4 + body[offset + 4 :])
    yield sealed(body[:41] + b"\1" + body[42:])
    yield tensor[:8] + struct.pack("<I2Q", 2, 0, 2**63)
    yield tensor[:8] + struct.pack("<Id", 0, 1)


def test_a_damaged_file_loads_as_the_empty_list(run, tmp_path):
    for data in damaged_files():
        (tmp_path / "f").write_bytes(data)
        assert list(run('[(model-load "f") (tensor-load "f")]')) == [NIL, NIL], data


@pytest.mark.parametrize(
    "call",
    [
        '(model-save "kept" [(cons "a" #(1)) (cons "b" (vector 1))])',
        '(model-save "kept" 5)',
        '(tensor-save "kept" (reshape #(1) []))',
        '(tensor-save "absent/file" #(1))',
        '(tensor-save "." #(1))',
    ],
)
def test_a_failed_save_is_false_and_changes_nothing(call, run, tmp_path):
    (tmp_path / "kept").write_text("old")
    assert run(call) is False
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept", "old")]


def test_compiled_code_saves_on_each_call(run):
    saved = run(
        """(require eshkol/xla)
           (define save (jit (lambda (x) (tensor-save "x" (* 2 x)))))
           (save #(1)) (save #(2)) (tensor-load "x")"""
    )
    assert display(saved) == "#(4)"


def test_source_without_the_permission_cannot_name_them():
    with pytest.raises(EshkolError, match="files"):
        Interpreter(installed()).evaluate("model-load")
