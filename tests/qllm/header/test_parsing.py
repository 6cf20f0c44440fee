"""The header reads any valid safetensors file, and refuses the rest."""

import json

import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save

from support.header import ODD_NAMES, describe


def entry(begin=0, end=8, **changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [begin, end]} | changes


@pytest.mark.parametrize("metadata", [None, {}, {"w": "\\"}])
def test_reads_any_spelling_of_the_header(file, metadata):
    name = "".join(ODD_NAMES)
    noted = entry(1, 9, note=[{"a": -1.5e-7}, True, False, None, [], 0, "]"])
    header = {name: noted, "__metadata__": metadata, "A": entry(0, 1, dtype="U8", shape=[])}
    text = json.dumps(header, indent="\t", sort_keys=True).replace("/", "\\/")
    file.forge(f" {text}\r\n ".encode(), b"\0" + np.float32([3, 4]).tobytes())
    target = np.zeros(2)
    assert file.read(describe(name, target)) is None
    assert_array_equal(target, load_file(file.path)[name])


GOOD = json.dumps({"w": entry()}).encode()
MALFORMED = [
    *[b"", b"[]", GOOD + b"x", GOOD + b"\0", GOOD[:-1] + b",}"],
    *[GOOD.replace(b"[2]", shape) for shape in [b"[-2]", b"[2.0]", b"[02]", b"[2,]", b"2"]],
    *[GOOD.replace(b"w", name) for name in [b"\n", b"\xff", rb"\q", rb"\u12", rb"\ud800"]],
    *[{"w": {k: v for k, v in entry().items() if k != lost}} for lost in entry()],
    {"w": entry(data_offsets=[0, 8, 8])},
    {"w": entry(0, 2**64 + 8)},
    b'{"__metadata__":' + b"[" * 100_000,
]


@pytest.mark.parametrize(
    ("header", "message"),
    [
        *[(header, "malformed header") for header in MALFORMED],
        ({"w": entry(8, 0)}, "overlap or leave a gap"),
        ({"w": entry(4, 12)}, "overlap or leave a gap"),
        ({"w": entry(), "v": entry()}, "overlap or leave a gap"),
        ({"w": entry(shape=[1])}, "do not fit its shape"),
        ({"w": entry(shape=[2**62 + 2])}, "do not fit its shape"),  # In bytes that wraps to 8.
        ({"w": entry(0, 2**50, shape=[2**48])}, "truncated"),
        ({"w": entry(0, 4, shape=[1])}, "bytes after its last tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_a_malformed_file_as_safetensors_does(file, header, message):
    file.forge(header, bytes(8))
    target = np.ones(2, "float32")
    assert message in file.read(w=target)
    assert target.all()
    with pytest.raises(safetensors.SafetensorError):
        load_file(file.path)


def test_refuses_a_name_that_the_file_holds_twice(file):
    file.forge(json.dumps({"w": entry(), "v": entry(8, 16)}).replace("v", "w").encode(), bytes(16))
    assert "twice" in file.read(w=np.ones(2))


def test_refuses_another_kind_of_file(file):
    file.path.write_text("Some notes about a model.")
    assert "is not a safetensors file" in file.read()


def test_refuses_a_file_cut_at_any_length(file):
    content = save({"é": np.ones(2), "b": np.ones(3, "int8")}, metadata={"k": "v"})
    target = np.zeros(2)
    for length in range(len(content)):
        file.path.write_bytes(content[:length])
        assert "truncated" in file.read(describe("é", target))
    assert not target.any()


def test_refuses_a_header_cut_at_any_length(file):
    text = json.dumps({"😀\n": entry(note=[-1.5e-7, None]), "__metadata__": {"k": "v"}}).encode()
    for length in range(len(text)):
        file.forge(text[:length], bytes(8))
        assert "malformed header" in file.read()
