"""The header writes and reads tensors as the safetensors and numpy packages do."""

import ctypes
import json
from ctypes import c_size_t, c_void_p

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save_file

from support.header import (
    BF16,
    DTYPES,
    ODD_NAMES,
    Sizes,
    Tensor,
    any_bits,
    describe,
)

FLOATS = ["float64", "float32", "float16", BF16]
SHAPES = [(), (0,), (3, 0, 2), (5,), (2, 3), (2, 1) * 8]
VIEWS = {
    "transposed": lambda base: base.T,
    "rows": lambda base: base[1::2],
    "inner": lambda base: base[1:, 1:4, 2:5],
    "column": lambda base: base[:, 2, 3:4],
    "sixteen": lambda base: base.reshape((2, 1, 2, 1, 5, 1, 3, 2) + (1,) * 8).T,
}


def contents(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def convert(function, values, dtype):
    result = np.empty(values.shape, dtype)
    function(c_void_p(values.ctypes.data), c_void_p(result.ctypes.data), c_size_t(values.size))
    return result


def truncated(values):
    """Return the bits of the largest normal float16 not above each magnitude, by search."""
    patterns = np.array([0, *range(0x0400, 0x7C01)], "uint16")
    magnitudes = np.minimum(patterns.view("float16").astype("float32"), 2.0**16)
    below = patterns[np.searchsorted(magnitudes, np.abs(values), side="right") - 1]
    return below | (np.signbit(values).astype("uint16") << 15)


@pytest.fixture
def every_kind(rng):
    return {
        f"{dtype}{shape}": any_bits(rng, dtype, shape) for dtype in DTYPES for shape in SHAPES
    } | {name: any_bits(rng, "int8", (3,)) for name in ODD_NAMES}


def test_safetensors_reads_every_dtype_shape_and_name(file, every_kind):
    assert file.write(**every_kind) is None
    assert contents(load_file(file.path)) == contents(every_kind)
    assert list(file.path.parent.iterdir()) == [file.path]


def test_reads_every_dtype_shape_and_name_from_safetensors(file, every_kind):
    others = {"unsigned": np.ones(3, "uint16"), "deep": np.ones((1,) * 20), "\0": np.ones(1)}
    save_file(every_kind | others, file.path, metadata={"a": '"}\\', "dtype": "😀"})
    targets = {name: np.zeros_like(array) for name, array in every_kind.items()}
    assert file.read(**targets) is None
    assert contents(targets) == contents(every_kind)


def test_every_tensor_is_aligned_in_the_file(file, every_kind):
    file.write(**every_kind)
    start = 8 + len(file.header())
    for name, written in json.loads(file.header()).items():
        assert (start + written["data_offsets"][0]) % every_kind[name].itemsize == 0


def test_a_file_may_hold_no_tensors(file):
    assert file.write() is None
    assert load_file(file.path) == {}
    assert file.read() is None
    assert "'w' is missing" in file.read(w=np.zeros(1))


def test_an_empty_tensor_needs_no_data(file):
    empty = describe("w", np.zeros((0, 3)), data=None, capacity=0)
    assert file.write(empty) is None
    assert file.read(empty) is None


def test_a_tensor_of_megabytes_is_read_whole(file, rng):
    values = rng.normal(size=400_001)
    save_file({"w": values}, file.path)
    target = np.zeros_like(values)
    assert file.read(w=target) is None
    assert_array_equal(target, values)


@pytest.mark.parametrize(
    "view", [*VIEWS.values(), lambda base: np.broadcast_to(base[:, :1], (2, 4, 3, 6))]
)
def test_a_view_is_written_in_row_major_order(file, view):
    values = view(np.arange(120, dtype="int16").reshape(4, 5, 6))
    assert file.write(w=values) is None
    assert_array_equal(load_file(file.path)["w"], values, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_reading_into_a_view_changes_only_its_elements(file, rng, view, dtype):
    base, expected = np.zeros((2, 4, 5, 6), dtype)
    values = rng.normal(size=view(base).shape).astype("float32")
    view(expected)[...] = values
    save_file({"w": values}, file.path)
    assert file.read(w=view(base)) is None
    assert_array_equal(base, expected)


def test_dense_is_row_major_and_keeps_a_rank_that_is_too_high_for_the_refusal(file):
    tensor = Tensor()
    file.library.dense(ctypes.byref(tensor), c_size_t(3), Sizes(2, 3, 4))
    assert (tensor.shape[:3], tensor.strides[:3], tensor.capacity) == ([2, 3, 4], [12, 4, 1], 24)
    file.library.dense(ctypes.byref(tensor), c_size_t(40), (c_size_t * 40)(*[1] * 40))
    assert "'w' has 40 dimensions" in file.write(tensor)


def test_every_float16_widens_exactly(library):
    halves = np.arange(2**16, dtype="uint16").view("float16")
    result = convert(library.from_float16, halves, "float32")
    assert_array_equal(result, halves.astype("float32"))
    assert_array_equal(np.signbit(result), np.signbit(halves))


def test_narrowing_to_float16_truncates_and_keeps_nan(library):
    kept = np.arange(2**19, dtype="uint32") << 13
    values = np.concatenate([kept, kept | 1, kept | 0x1FFF]).view("float32")
    result, nan = convert(library.to_float16, values, "uint16"), np.isnan(values)
    assert_array_equal(result[~nan], truncated(values[~nan]))
    assert np.isnan(result[nan].view("float16")).all()


@pytest.mark.parametrize("target", FLOATS)
@pytest.mark.parametrize("source", FLOATS)
def test_reading_converts_among_floats(file, rng, source, target):
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e300, 65535, 1 + 2**-8, 1 + 3 * 2**-8]
    with np.errstate(over="ignore"):
        values = np.append(rng.normal(size=500) * 10 ** rng.uniform(-9, 6, 500), edges)
        values = values.astype(source)
        expected = values.astype(target if target == "float64" else "float32")
        if target == "float16" != source:
            expected = np.where(np.isnan(expected), np.nan, truncated(expected).view("float16"))
        expected = expected.astype(target)
    save_file({"w": values}, file.path)
    result = np.zeros(values.shape, target)
    assert file.read(w=result) is None
    assert_array_equal(result.astype("float64"), expected.astype("float64"))
