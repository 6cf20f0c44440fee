"""The header refuses tensors and paths that it cannot use, and changes nothing."""

import numpy as np
import pytest
from safetensors.numpy import save, save_file

from support.header import File, describe


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_sparse": 1}, "'w' is sparse"),
        ({"dims": 17}, "'w' has 17 dimensions"),
        ({"dtype": 9}, "'w' has the unknown dtype 9"),
        ({"dtype": -1}, "'w' has the unknown dtype -1"),
        ({"data": None}, "'w' has NULL data"),
        ({"capacity": 5}, "'w' has strides that leave its capacity of 5"),
        ({"strides": (4, 1)}, "'w' has strides that leave"),
        ({"strides": (0, 2**63)}, "'w' has strides that leave"),  # Twice that wraps to 0.
        ({"strides": (2**64 - 1, 1), "capacity": 2**64 - 1}, "'w' has strides that leave"),
        ({"shape": (2**32, 2**32), "strides": (0, 0)}, "'w' is too large"),
        ({"name": b"first"}, "'first' has a duplicate name"),
        ({"name": b"__metadata__"}, "'__metadata__' has a name that safetensors reserves"),
        ({"name": None}, "tensor 1 has no name"),
        *[
            ({"name": name}, "tensor 1 is not UTF-8")
            for name in [b"\x80", b"\xe2\x82", b"\xc0\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]
        ],
    ],
)
def test_a_bad_tensor_is_refused_by_name_and_changes_nothing(file, changes, message):
    file.path.write_bytes(before := save({"first": np.ones(2), "w": np.ones((2, 3))}))
    tensors = describe("first", np.zeros(2)), describe("w", np.zeros((2, 3)), **changes)
    assert message in file.write(*tensors)
    assert message in file.read(*tensors)
    assert [path.read_bytes() for path in file.path.parent.iterdir()] == [before]
    assert not tensors[0].array.any()


def test_a_path_that_cannot_be_used_is_reported_and_leaves_nothing(library, file):
    absent = File(library, file.path / "inside")
    assert absent.write().startswith(f"cannot write {absent.path}: ")
    assert absent.read().startswith(f"cannot read {absent.path}: ")
    file.path.mkdir()
    assert file.write().startswith("cannot write")
    assert file.read().startswith("cannot read")
    assert list(file.path.parent.iterdir()) == [file.path]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (describe("x", np.zeros((2, 3))), "'x' is missing"),
        (describe("w", np.zeros((3, 2))), "'w' has the shape [3,2] here but [2,3]"),
        (describe("w", np.zeros((2, 3, 1))), "'w' has the shape [2,3,1] here but [2,3]"),
        (describe("deep", np.zeros((1,) * 16)), "'deep' has the shape"),
        (describe("w", np.zeros((2, 3), "int64")), "'w' has the dtype I64 here but F64"),
        (describe("unsigned", np.zeros(1, "float16")), "has the dtype F16 here but U16"),
        (describe("w", np.zeros((2, 3)), strides=(0, 1)), "'w' is a view whose elements overlap"),
        (describe("w", np.zeros((2, 3)), strides=(2, 1)), "'w' is a view whose elements overlap"),
    ],
)
def test_a_mismatch_is_refused_before_any_tensor_changes(file, tensor, message):
    others = {"unsigned": np.ones(1, "uint16"), "deep": np.ones((1,) * 17)}
    save_file({"first": np.ones(2), "w": np.ones((2, 3))} | others, file.path)
    first = describe("first", np.zeros(2))
    assert message in file.read(first, tensor)
    assert not first.array.any()
