"""QLMW, and the files that hold only weights."""

import gzip
import struct
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_port import EshkolError
from support.models import SHARED, edit, export, needs_shared, normal, run_onnxruntime

FIXTURES = SHARED / "eshkol" / "fixtures"


def qlmw(version=3, width=4, kinds=(2, 1, 0, 2, 1, 2), hidden=3):
    count = len(kinds) * (4 * width**2 + 3 * width * hidden + 2 * width + 2 * hidden)
    header = struct.pack("<7I", 0x514C4D57, version, width, len(kinds), hidden, 16, 2)
    return header + (0.3 * normal(count)).tobytes() + np.int32(kinds).tobytes()


def eskm(*entries):
    body = b"ESKM" + struct.pack("<3I", 1, len(entries), 0)
    for name, array in entries:
        body += struct.pack(
            f"<I{len(name)}sI{array.ndim}QB", len(name), name, array.ndim, *array.shape, 0
        )
        body += array.tobytes()
    return body + struct.pack("<I", zlib.crc32(body))


ODD_NAMES = b"z", b"a", b"a.b", b"", b"z", b"\xff\n(exit)", b"__metadata__", b"0"
ESKM = eskm(*((name, normal(*range(2, n % 4 + 2), dtype="f8")) for n, name in enumerate(ODD_NAMES)))


def round_trip(cli, path, suffix):
    assert cli("import -o port", path).status == cli(f"export port -o out{suffix}").status == 0
    return Path(f"out{suffix}").read_bytes()


@pytest.mark.parametrize(
    ("suffix", "content"),
    [(".qlmw", qlmw()), (".qlmw", qlmw(kinds=(7,))), (".eskm", ESKM), (".eskm", eskm())],
    ids=["six layers", "one layer", "odd names", "empty"],
)
def test_a_file_is_told_by_its_content_and_comes_back_byte_for_byte(suffix, content, cli):
    Path("model.bin").write_bytes(content)
    assert round_trip(cli, "model.bin", suffix) == content


@needs_shared
@pytest.mark.parametrize(
    "name", ["dense.qlmw", "interpreter.qlmw.gz", "mlp.eskm", "edge.eskm", "matrix.eskt"]
)
def test_the_public_files_come_back_byte_for_byte(name, cli):
    content = (FIXTURES / name).read_bytes()
    content = gzip.decompress(content) if name.endswith(".gz") else content
    assert round_trip(cli, FIXTURES / name, Path(name).suffixes[0]) == content


@needs_shared
def test_the_dense_machine_reproduces_its_recorded_steps():
    samples = np.load(FIXTURES / "dense_samples.npz")
    model = eshkol_port.import_model(FIXTURES / "dense.qlmw")
    for name, ours in model({"state": samples["state_in"], "context": samples["context"]}).items():
        assert_allclose(ours, samples[f"{name}_out"], rtol=0, atol=1e-5)


@needs_shared
def test_the_real_machine_reproduces_its_recorded_steps():
    samples = dict(np.load(FIXTURES / "interpreter_samples.npz"))
    model = eshkol_port.import_model(FIXTURES / "interpreter.qlmw.gz")
    for i, p in enumerate(samples["program"]):
        context = samples["program_context"][p, : samples["program_length"][p]]
        steps = model({"state": samples["state_in"][i, None], "context": context[None]})
        ours = steps["backward" if samples["is_backward"][i] else "forward"][0]
        assert_allclose(ours, samples["state_out"][i], rtol=0, atol=1e-5)


def test_a_machine_verifies_trains_and_exports(cli, tmp_path):
    Path("m.qlmw").write_bytes(qlmw())
    model = eshkol_port.import_model("m.qlmw")
    inputs = {"state": 9 * normal(2, 4), "context": normal(2, 3, 4)}
    for each in (inputs, inputs | {"context": normal(2, 0, 4)}):
        assert eshkol_port.verify(model, inputs=each).passed
    trained = eshkol_port.train(model, inputs | {"target": normal(2, 4)}, loss="mse", steps=2).model
    trained.export("t.qlmw")
    assert eshkol_port.verify(trained, "t.qlmw", inputs=inputs).passed
    theirs = run_onnxruntime(export(trained, tmp_path), inputs)
    assert_allclose(theirs["forward"], trained(inputs)["forward"], rtol=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (qlmw()[:-1], "is truncated: it has"),
        (qlmw()[:9], "is truncated"),
        (qlmw() + b"\0", "is too long"),
        (qlmw(version=4), "version 4"),
        (qlmw()[:8] + struct.pack("<5I", *[2**31] * 5), "is truncated"),
        (gzip.compress(qlmw())[:-20], "truncated or damaged"),
        (ESKM[:-9], "truncated"),
        (ESKM[:40] + b"?" + ESKM[41:], "checksum is wrong"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(content, message, cli):
    Path("model.bin").write_bytes(content)
    outcome = cli("import model.bin -o port")
    assert (outcome.status, message in outcome.err, Path("port").exists()) == (2, True, False)


@pytest.mark.parametrize("name", ["w.eskm", "w.safetensors", "w.onnx"])
def test_weights_alone_get_a_source_to_fill_in(name, cli):
    w = normal(3, 2, dtype="f8")
    Path("w.eskm").write_bytes(eskm((b"dense.weight", w)))
    safetensors.numpy.save_file({"dense.weight": w}, "w.safetensors")
    graph = onnx.helper.make_graph(
        [], "g", [], [], [onnx.numpy_helper.from_array(w, "dense.weight")]
    )
    onnx.save(onnx.helper.make_model(graph), "w.onnx")
    assert "holds only weights" in cli(f"import {name} -o port").err
    assert "p.dense.weight : f64 [3 2]" in Path("port/model.esk").read_text("utf-8")
    with pytest.raises(EshkolError, match="write its forward function"):
        eshkol_port.load("port")({"x": np.eye(3)})
    edit(Path("port"), "(error ", "(linear x p.dense) #;(")
    assert_allclose(eshkol_port.load("port")({"x": np.eye(3)})["output"], w)


def test_a_format_refuses_what_it_cannot_hold(tiny, cli):
    assert "was not imported from one" in cli("export tiny -o m.qlmw").err
    assert "ESKT holds one tensor" in cli("export tiny -o m.eskt").err
    assert "has no option --exact" in cli("import tiny.onnx -o other --exact").err
    safetensors.numpy.save_file({"n": np.int64([2**53 + 1])}, "w.safetensors")
    with pytest.raises(EshkolError, match="cannot hold the weight n"):
        eshkol_port.import_model("w.safetensors").export("w.eskm")
