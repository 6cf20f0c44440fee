"""Large weights are read from where they lie in an ONNX file."""

import json

import onnx
import pytest

import eshkol_port
from eshkol_import_onnx.loading import parse_file
from eshkol_import_onnx.skimming import skim_file
from eshkol_port import EshkolError
from support.models import assert_round_trip, normal, parse

GRAPH = """(float[n, 512] x) => (float[n, 512] y) {
    h = Gemm <transB = 1> (x, first, bias)
    y = MatMul(h, second)
}"""


@pytest.fixture
def original():
    large = {"first": normal(600, 512) / 20, "second": normal(600, 512, seed=1) / 20}
    return parse(GRAPH, **large, bias=normal(600))


def test_they_are_left_out_of_the_message_and_still_ported(original, tmp_path):
    assert_round_trip(original, [{"x": normal(3, 512)}], tmp_path)
    assert skim_file(tmp_path / "model.onnx").ByteSize() < 5000
    assert not json.loads((tmp_path / "port/model.json").read_text())["original"]["data_sha256"]


def test_a_link_to_the_file_serves_as_well(original, tmp_path):
    (tmp_path / "store").mkdir()
    onnx.save(original, tmp_path / "store" / "blob")
    (tmp_path / "café.onnx").symlink_to(tmp_path / "store" / "blob")
    assert eshkol_port.verify(eshkol_port.import_model(tmp_path / "café.onnx")).passed


@pytest.mark.parametrize("share", [0.3, 0.7, 0.9999])
def test_a_file_that_is_cut_short_is_refused(original, share, tmp_path):
    content = original.SerializeToString()
    (tmp_path / "model.onnx").write_bytes(content[: int(share * len(content))])
    with pytest.raises(EshkolError, match="cut short"):
        eshkol_port.import_model(tmp_path / "model.onnx")


def test_a_weight_with_too_few_bytes_is_refused(original, tmp_path):
    original.graph.initializer[0].raw_data = original.graph.initializer[0].raw_data[4:]
    onnx.save(original, tmp_path / "model.onnx")
    with pytest.raises(EshkolError, match=r"first .* match its size"):
        eshkol_port.import_model(tmp_path / "model.onnx")


def test_a_place_that_a_tensor_does_not_use_is_not_read(original, tmp_path):
    first = original.graph.initializer[0]
    first.float_data.extend(onnx.numpy_helper.to_array(first).ravel().tolist())
    first.ClearField("raw_data")
    for key in ("location", "offset", "length"):
        first.external_data.add(key=key, value="0")
    (tmp_path / "model.onnx").write_bytes(original.SerializeToString())
    assert skim_file(tmp_path / "model.onnx").graph.initializer[0] == first


def test_a_file_too_large_to_parse_whole_is_not_called_corrupt(tmp_path):
    with (tmp_path / "model.onnx").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(EshkolError, match="larger than the 2 GB"):
        parse_file(tmp_path / "model.onnx")
