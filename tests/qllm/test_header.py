"""`eshkol_qllm.h` alone, judged by the safetensors and numpy packages."""

import ctypes
import json
import locale
import shutil
import subprocess
from ctypes import c_bool, c_char_p, c_float, c_int, c_size_t, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
from numpy.testing import assert_array_equal
from safetensors.numpy import load_file, save, save_file

HEADER = Path(__file__).parents[2] / "qllm" / "eshkol_qllm" / "eshkol_qllm.h"
BF16 = np.dtype(ml_dtypes.bfloat16).name
QLLM_DTYPES = ["float32", "float16", "int32", "int16", "int8", "uint8", "bool", "complex64", BF16]
DTYPES = {name: number for number, name in enumerate(QLLM_DTYPES)} | {"float64": 64, "int64": 65}
FLOATS = ["float64", "float32", "float16", BF16]
SHAPES = [(), (0,), (3, 0, 2), (5,), (2, 3), (2, 1) * 8]
ODD_NAMES = ["", 'a"b\\c/d', "\b\f\n\r\t\x01\x7f", "é€😀", "{"]
VIEWS = {
    "transposed": lambda base: base.T,
    "rows": lambda base: base[1::2],
    "inner": lambda base: base[1:, 1:4, 2:5],
    "column": lambda base: base[:, 2, 3:4],
    "sixteen": lambda base: base.reshape((2, 1, 2, 1, 5, 1, 3, 2) + (1,) * 8).T,
}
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


@pytest.fixture(scope="module")
def library(compile_c):
    loaded = ctypes.CDLL(str(compile_c("header.c", shared=True)))
    loaded.write_file.restype = loaded.read_file.restype = c_char_p
    return loaded


@pytest.fixture
def file(library, tmp_path):
    return File(library, tmp_path / "w.safetensors")


def any_bits(rng, dtype, shape):
    count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = rng.integers(2 if dtype == "bool" else 256, size=count, dtype="uint8")
    return raw.view(dtype).reshape(shape)


def contents(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def entry(begin=0, end=8, **changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [begin, end]} | changes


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


BLOCK = Block(1, 2, 3, 1, 24, 2, 0.1, -0.7, True, False, True, False, True, 3, 5)
BLOCK_JSON = {
    "type": "geometric",
    "scoring": "geodesic",
    "activation": "gelu_tanh",
    "ff_type": "gated",
    "hidden_dim": 24,
    "num_heads": 2,
    "dropout_rate": 0.1,
    "curvature": -0.7,
    "causal": True,
    "pre_norm": False,
    "unprojected": True,
    "additive_weights": False,
    "ff_bias": True,
    "window": 3,
    "kan_grid": 5,
}
MODEL = (16, 2, 11, 32, 2, True, False)
MODEL_JSON = {
    "dim": 16,
    "num_layers": 2,
    "vocab_size": 11,
    "max_seq_len": 32,
    "positional_encoding": "learned",
    "final_norm": True,
    "tied_output": False,
}


def test_the_configuration_leads_the_header(file):
    alphabet = "".join(ODD_NAMES)
    assert file.write(w=np.ones(2), config=Config(*MODEL, alphabet.encode(), BLOCK)) is None
    assert file.header().startswith(b'{"__metadata__":{"qllm":"')
    assert file.config() == MODEL_JSON | BLOCK_JSON | {"alphabet": alphabet}
    assert file.read(w=np.ones(2)) is None


def test_blocks_are_listed_whole(file):
    assert file.write(config=Config(*MODEL, blocks=(Block * 2)(BLOCK, BLOCK))) is None
    assert file.config() == MODEL_JSON | {"blocks": [BLOCK_JSON] * 2}


@pytest.mark.parametrize(
    ("option", "spellings"),
    [
        ("type", "standard geometric sparse"),
        ("scoring", "dot_product additive geodesic"),
        ("activation", "gelu relu swish gelu_tanh"),
        ("ff_type", "standard gated kan"),
        ("positional_encoding", "none sinusoidal learned"),
    ],
)
def test_an_enum_is_spelled_out_or_refused(file, option, spellings):
    def write(value):
        config = Config()
        setattr(config if hasattr(config, option) else config.block, option, value)
        return file.write(config=config)

    for value, spelling in enumerate(spellings.split()):
        assert write(value) is None
        assert file.config()[option] == spelling
    for value in (-1, len(spellings.split())):
        assert f"unknown {option} {value}" in write(value)


def test_floats_get_the_shortest_digits_that_read_back(file, rng):
    values = any_bits(rng, "float32", (2000,))
    values = np.append(values[np.isfinite(values)], np.float32([0, 100, 1e-45, 3.4028235e38]))
    blocks = (Block * len(values))(*(Block(curvature=value) for value in values))
    assert file.write(config=Config(num_layers=len(values), blocks=blocks)) is None
    written = [block["curvature"] for block in file.config(parse_int=float)["blocks"]]
    assert written == [float(str(value)) for value in values]


def test_floats_ignore_a_locale_with_a_decimal_comma(file, tmp_path, monkeypatch):
    if shutil.which("localedef"):
        characters = "".join(f"<U{code:04X}> \\x{code:02x}\n" for code in range(128))
        (tmp_path / "map").write_text(f"<code_set_name> ASCII\nCHARMAP\n{characters}END CHARMAP\n")
        numbers = 'decimal_point ","\nthousands_sep ""\ngrouping -1'
        source = f"LC_NUMERIC\n{numbers}\nEND LC_NUMERIC\n".encode()
        command = ["localedef", "-c", "-f", tmp_path / "map", tmp_path / "de_DE"]
        subprocess.run(command, input=source, capture_output=True)
        monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "de_DE")
    except locale.Error:
        pytest.skip("needs a locale with a decimal comma")
    try:
        assert locale.localeconv()["decimal_point"] == ","
        assert file.write(config=Config(block=BLOCK)) is None
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)
    assert file.config()["curvature"] == -0.7


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config(block=Block(curvature=np.nan)), "curvature that is not finite"),
        (Config(block=Block(dropout_rate=np.inf)), "dropout_rate that is not finite"),
        (Config(alphabet=b"caf\xe9"), "alphabet that is not UTF-8"),
        (Config(*MODEL, blocks=(Block * 2)(BLOCK, Block(9))), "block 1 has the unknown type 9"),
    ],
)
def test_a_bad_configuration_is_refused_before_writing(file, config, message):
    assert message in file.write(config=config)
    assert not any(file.path.parent.iterdir())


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


@pytest.mark.skipif(shutil.which("c++") is None, reason="needs a C++ compiler")
def test_a_cpp_library_exports_the_abi_version(tmp_path):
    source = f'#include "{HEADER}"\nESHKOL_LIBRARY;\n'
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-shared", "-fPIC", "-fvisibility=hidden"]
    command = ["c++", "-std=c++11", *flags, "-x", "c++", "-", "-o", tmp_path / "cpp.so"]
    subprocess.run(command, input=source, text=True, check=True)
    assert c_int.in_dll(ctypes.CDLL(str(tmp_path / "cpp.so")), "eshkol_abi_version").value == 1
