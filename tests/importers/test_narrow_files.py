"""Types of 8 bits and fewer, in every kind of file."""

import json

import numpy as np
import onnx
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_port.files import arrays, npz, packing
from support.models import port
from support.quantized import Input, codes, node_model

NARROW = sorted({dtypes.name_of(x) for x in dtypes.BY_NAME.values() if dtypes.is_narrow(x)})


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@given(st.sampled_from(NARROW), st.lists(st.integers(0, 5), max_size=3), st.integers(0, 99))
def test_bytes_are_packed_as_onnx_packs_them(name, shape, seed):
    array = np.asarray(codes(name, *shape, seed=seed)).T
    data = packing.to_bytes(array)
    assert data.tobytes() == onnx.numpy_helper.from_array(array).raw_data
    assert_same_bits(packing.from_bytes(data, array.dtype, array.shape), array)


def test_safetensors_keep_every_narrow_type(tmp_path):
    path, stored = tmp_path / "w.safetensors", {name: codes(name, 3, 5).T for name in NARROW}
    arrays.write_safetensors(path, stored, {"a": "b"})
    for name, array in arrays.read_safetensors(path).items():
        assert_same_bits(array, stored[name])
    assert {name: each.dtype for name, each in arrays.read_types(path).items()} == {
        name: array.dtype for name, array in stored.items()
    }
    assert arrays.read_metadata(path) == {"a": "b"}
    with safetensors.safe_open(path, "numpy") as file:
        assert [file.get_tensor(name).nbytes for name in ("i4", "u2")] == [8, 4]


@pytest.mark.parametrize("claim", [{"w": ["i4", [9]]}, {"v": ["i4", [4]]}, {"w": ["u8", [2]]}, 7])
def test_false_metadata_about_packing_is_refused(claim, tmp_path):
    path = tmp_path / "w.safetensors"
    safetensors.numpy.save_file(
        {"w": np.zeros(2, "u1")}, path, {"eshkol.packed": json.dumps(claim)}
    )
    with pytest.raises(EshkolError, match="damaged"):
        arrays.read_safetensors(path)


@pytest.mark.parametrize("name", ["i4", "u2", "f8"])
def test_external_codes_stay_as_narrow_in_the_folder_and_the_exports(name, tmp_path):
    weight, scale = codes(name, 33, 65), Input(np.float32(0.5))
    original, feed = node_model("DequantizeLinear", [weight, scale], 25)
    onnx.save(original, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    eshkol_port.import_model(tmp_path / "m.onnx").save(tmp_path / "port")
    model = eshkol_port.load(tmp_path / "port")
    assert_array_equal(model(feed)["out0"], weight.astype("float32") / 2)
    model.export(tmp_path / "out.onnx")
    model.export(tmp_path / "out.safetensors")
    assert_same_bits(arrays.read_safetensors(tmp_path / "out.safetensors")["in0"], weight)
    for file in ("port/weights.safetensors", "out.onnx", "out.safetensors"):
        assert (tmp_path / file).stat().st_size < weight.size * dtypes.width(weight.dtype) / 8 + 400


@pytest.mark.parametrize("name", ["i4", "f8e5m2", "bf16"])
def test_a_model_with_such_inputs_and_outputs_runs_and_verifies(name, tmp_path, cli):
    x = codes(name, 3, 5)
    assert eshkol_port.verify(port(node_model("Transpose", [Input(x, 1)])[0], tmp_path))
    npz.write_npz(tmp_path / "in.npz", {"in0": x})
    outcome = cli("", "run", tmp_path / "port", "--inputs", tmp_path / "in.npz", "-o", "out.npz")
    assert outcome.status == 0, outcome.err
    assert_array_equal(np.load("out.npz")["out0"], x.T.astype(float))


@pytest.mark.parametrize("name", NARROW)
def test_a_small_constant_reads_back_from_the_source(name, tmp_path):
    zero = codes("u8", 9) >> (8 - dtypes.width(dtypes.BY_NAME[name]))
    zero = zero.view(dtypes.BY_NAME[name])
    model = port(node_model("Identity", [zero], 25)[0], tmp_path)
    assert_same_bits(model({})["out0"], zero)


@pytest.mark.parametrize("name", ["i2", "u2"])
def test_integers_of_two_bits_can_be_joined(name, evaluate):
    joined = evaluate(f"""(require eshkol/xla)
        (define x (cast (tensor [1 0] :dtype i8) {name}))
        (concat [x x])""")
    assert_same_bits(joined.array, np.array([1, 0, 1, 0], dtypes.BY_NAME[name]))


def test_an_input_too_large_for_a_float_without_infinity_is_refused(tmp_path):
    model = port(node_model("Transpose", [Input(codes("f8", 1, 2), 1)])[0], tmp_path)
    with pytest.raises(EshkolError, match=r"holds 1000\.0, which does not fit in f8"):
        model({"in0": np.float32([[1, 1000]])})
