"""qLLM's tensors as raw dumps and as live pointers."""

import ctypes
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import eshkol_port
from eshkol_port import EshkolError
from eshkol_port.model import paths
from eshkol_qllm import TensorLibrary, new_model
from eshkol_qllm.tensors import DTYPES, truncated_float16
from support.optional import flax_nnx

CONFIG = {
    "dim": 4,
    "hidden_dim": 6,
    "num_heads": 2,
    "num_layers": 1,
    "vocab_size": 5,
    "max_seq_len": 8,
}
IDS = {"input_ids": np.array([[1, 4, 2]])}


def weights_of(model):
    return {name: np.array(x) for name, x in paths.flatten(model.params).items()}


@pytest.fixture
def manifest(cli):
    """Dump a model, and return its manifest as a dict."""
    tensors = {}
    for name, array in weights_of(new_model(CONFIG)).items():
        array.tofile(f"{name}.bin")
        tensors[name] = {"file": f"{name}.bin", "dtype": "float32", "shape": list(array.shape)}
    return {"config": dict(CONFIG), "tensors": tensors}


def as_toml(manifest):
    tables = {"config": manifest["config"]}
    tables |= {f"tensors.{name}": entry for name, entry in manifest["tensors"].items()}
    return "".join(
        f"[{title}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
        for title, table in tables.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("name", "spell"), [("m.json", json.dumps), ("m.toml", as_toml)])
def test_a_manifest_gives_the_model_that_was_dumped(name, spell, encoding, manifest):
    Path(name).write_text(spell(manifest), encoding, newline="\r\n")
    ported, dumped = eshkol_port.import_model(name, exact=True), new_model(CONFIG)
    assert ported.source == dumped.source
    np.testing.assert_equal(weights_of(ported), weights_of(dumped))


def test_narrow_weights_are_computed_in_float32_and_leave_as_they_came(manifest, cli):
    flax_nnx()
    narrow = np.fromfile("output_weights.bin", "f").astype("f2")
    narrow.tofile("output_weights.bin")
    manifest["tensors"]["output_weights"]["dtype"] = "QLLM_DTYPE_FLOAT16"
    manifest["tensors"]["steps.taken"] = manifest["tensors"]["final_norm_beta"] | {"dtype": "i32"}
    Path("m.json").write_text(json.dumps(manifest))
    assert "no use for steps.taken" in cli("import m.json -o port").err
    assert cli("verify port").status == cli("export port -o w.safetensors").status == 0
    stored = safetensors.numpy.load_file("w.safetensors")
    assert stored.keys() == manifest["tensors"].keys()
    assert stored["output_weights"].tobytes() == narrow.tobytes()


def test_every_dtype_comes_through_a_view_of_sixteen_dimensions(cli, rng):
    tensors, wanted = {}, {}
    for dtype in DTYPES.values():
        whole = (rng.random((4, 6)) * 9 * (rng.random((4, 6)) < 0.7)).astype(dtype)
        whole.tofile(dtype.name)
        wanted[dtype.name] = whole[1:, ::2].T.reshape(3, *[1] * 14, 3)
        entry = {"file": dtype.name, "dtype": dtype.name, "offset": 6 * dtype.itemsize}
        tensors[dtype.name] = entry | {"shape": [3, *[1] * 14, 3], "strides": [2, *[99] * 14, 6]}
    Path("m.json").write_text(json.dumps({"tensors": tensors}))
    assert cli("import m.json -o port").status == cli("export port -o w.safetensors").status == 0
    for name, array in safetensors.numpy.load_file("w.safetensors").items():
        np.testing.assert_array_equal(array, wanted.pop(name), strict=True)
    assert not wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shape": [5, 4]}, r"output_weights has the shape \[5 4\], but the configuration"),
        ({"shape": [2**40, 2**40]}, "output_weights is truncated"),
        ({"shape": [2**40, 5], "strides": [0, 1]}, "too large for its buffer"),
        ({"strides": [6, 1]}, "output_weights has strides that leave its buffer"),
        ({"strides": [-5, 1]}, "0 or more, as its strides"),
        ({"offset": 4}, "truncated"),
        ({"file": "x" * 300}, "which is missing"),
        ({"dtype": "float16", "strides": [5, 1]}, "has 40 bytes as f16"),
        ({"dtype": "float16"}, "has 40 bytes as f16"),
        ({"dtype": "int32"}, "weights must be floats"),
        ({"dtype": "double"}, "unknown dtype double"),
        ({"shape": [1] * 15 + [4, 5]}, "17 dimensions"),
        ({"type": "SPARSE"}, "output_weights is a sparse tensor"),
        ({"file": "../x.bin"}, "outside the model's folder"),
        ({"file": "x.bin"}, "x.bin, which is missing"),
        ({"stride": [5, 1]}, "no field stride"),
        (None, "output_weights, which is missing"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(change, message, manifest):
    entry = manifest["tensors"].pop("output_weights")
    manifest["tensors"] |= {"output_weights": entry | change} if change else {}
    Path("m.json").write_text(json.dumps(manifest))
    with pytest.raises(EshkolError, match=message):
        eshkol_port.import_model("m.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tied_output": True}, "holds output_weights, which the configuration has no place for"),
        ({"num_heads": 3}, "does not divide dim"),
        ({"scoring": "geodesic", "curvature": 1}, "curvature must be negative"),
        ({"type": "sparse"}, "needs a window"),
        ({"activation": "tanh"}, "must be one of gelu"),
        ({"causal": "false"}, "must be true or false"),
        ({"prenorm": True}, "prenorm is no option"),
        ({"blocks": [{}, {}]}, "must list 1 block"),
        ({"num_layers": 10**9}, "the limit is"),
        ({"alphabet": "abc"}, "3 characters"),
    ],
)
def test_a_bad_configuration_is_refused(change, message, manifest):
    manifest["config"] |= change
    Path("m.json").write_text(json.dumps(manifest))
    with pytest.raises(EshkolError, match=message):
        eshkol_port.import_model("m.json")


def test_a_truncated_safetensors_file_is_refused(cli):
    new_model(CONFIG).export("m.safetensors")
    whole = Path("m.safetensors").read_bytes()
    for length in (20, 700, len(whole) - 1):
        Path("m.safetensors").write_bytes(whole[:length])
        outcome = cli("import m.safetensors -o port")
        assert (outcome.status, "cut short" in outcome.err, Path("port").exists()) == (
            2,
            True,
            False,
        )


@given(st.floats(width=32, allow_nan=False))
def test_float16_is_the_next_towards_zero_or_else_zero_or_infinite(x):
    half = float(truncated_float16(np.float32(x)))
    assert np.signbit(half) == np.signbit(x)
    if abs(x) < 2.0**-14 or abs(x) >= 2.0**16:
        assert abs(half) == (0 if abs(x) < 1 else np.inf)
    else:
        assert abs(half) <= abs(x) < abs(half) + 2.0 ** (np.floor(np.log2(abs(x))) - 10)


@pytest.fixture
def live(compile_c):
    """Return a library, and a function that makes one of its tensors over an array's memory."""

    def load(*flags):
        path = compile_c("live.c", flags=flags, shared=True)
        wrap = ctypes.CDLL(path).test_wrap
        wrap.restype = ctypes.c_void_p
        wrap.argtypes = [ctypes.c_size_t] * 7

        def pointer(array, capacity=None, is_sparse=False):
            number = next(n for n, dtype in DTYPES.items() if dtype == array.dtype)
            sizes = np.uintp([array.shape, np.array(array.strides) // array.itemsize])
            layout = array.ndim, sizes[0].ctypes.data, sizes[1].ctypes.data
            return wrap(array.ctypes.data, number, *layout, capacity or array.size, is_sparse)

        return TensorLibrary(path), pointer

    return load


def test_a_live_model_is_ported_and_written_back_whole_or_not_at_all(live):
    library, pointer = live()
    original, other = new_model(CONFIG, faithful=True), new_model(CONFIG, seed=1)
    memory = weights_of(original)
    pointers = {name: pointer(array) for name, array in memory.items()}
    np.testing.assert_equal(library.import_model(CONFIG, pointers)(IDS), original(IDS))
    with pytest.raises(EshkolError, match=r"output_weights is f32 \[5 4\], and cannot"):
        library.write_model(
            other, pointers | {"output_weights": pointer(odd := np.zeros((5, 4), "f"))}
        )
    assert not odd.any()
    with pytest.raises(EshkolError, match="share their memory"):
        library.write_model(other, pointers | {"final_norm_beta": pointers["final_norm_gamma"]})
    np.testing.assert_equal(memory, weights_of(original))
    library.write_model(other, pointers)
    np.testing.assert_equal(memory, weights_of(other))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_a_described_view_is_read_and_written_in_place(dtype, live):
    library, pointer = live("-DDESCRIBE")
    whole = np.arange(12).reshape(3, 4).astype(dtype)
    view = pointer(whole[:, ::2].T, capacity=12)
    np.testing.assert_array_equal(library.read(view), whole[:, ::2].T, strict=True)
    library.write(view, np.zeros((2, 3), dtype))
    np.testing.assert_array_equal(
        whole, (np.arange(12) * (np.arange(12) % 2)).reshape(3, 4).astype(dtype)
    )


def test_live_tensors_truncate_and_refuse(live, compile_c):
    library, pointer = live("-DDESCRIBE")
    half = np.zeros(2, "f2")
    library.write(pointer(half), np.float32([1 + 1.9 * 2**-10, 5e-5]))
    assert half.tolist() == [1 + 2**-10, 0]
    for bad, message in [
        (pointer(half, is_sparse=True), "sparse"),
        (pointer(np.zeros(9)[::2], capacity=8), "strides that leave"),
        (0, "not null"),
    ]:
        with pytest.raises(EshkolError, match=message):
            library.read(bad)
    with pytest.raises(EshkolError, match="no symbol qllm_tensor_get_shape"):
        TensorLibrary(compile_c("geometric.c", shared=True))
