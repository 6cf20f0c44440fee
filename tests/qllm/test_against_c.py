"""Ports of a qLLM that a C program wrote, judged by that program and by the Flax model."""

import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import eshkol_port
from eshkol_lang.data import Record, Tensor, make_list
from eshkol_lang.evaluator import machine
from eshkol_lang.interpreter import Interpreter
from eshkol_port import registry
from eshkol_port.files.arrays import read_metadata
from eshkol_port.files.identify import sha256
from eshkol_port.model import paths
from eshkol_port.testing import assert_gradients
from eshkol_qllm.config import read_config
from eshkol_qllm.settings import settings_of
from support.models import edit, export, run_onnxruntime
from support.optional import flax_nnx

IDS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
FLAGS = "causal pre_norm tied_output final_norm ff_bias additive_weights"
OPTIONS = dict.fromkeys(FLAGS.split(), (True, False)) | {
    "type": ("standard", "geometric", "sparse"),
    "scoring": ("dot_product", "additive", "geodesic"),
    "activation": ("gelu", "gelu_tanh", "relu", "swish"),
    "ff_type": ("standard", "gated", "kan"),
    "positional_encoding": ("none", "sinusoidal", "learned"),
    "dropout_rate": (0, 0.1),
    "curvature": (-1, -2),
    "num_heads": (1, 2),
}


def pairs_of(options):
    return set(itertools.combinations(options.items(), 2))


def covering_every_pair():
    draw = random.Random(0)
    drawn = [{name: draw.choice(each) for name, each in OPTIONS.items()} for _ in range(500)]
    candidates = [(options, pairs_of(options)) for options in drawn]
    left = set().union(*(pairs for _, pairs in candidates))
    assert len(left) == sum(len(a) * len(b) for a, b in itertools.combinations(OPTIONS.values(), 2))
    while left:
        best, pairs = max(candidates, key=lambda candidate: len(candidate[1] & left))
        left -= pairs
        yield best


COVER = list(covering_every_pair())
MIXED = {"scoring": "geodesic", "1.scoring": "additive", "1.ff_type": "kan", "1.num_heads": 4}


def error(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def logits_of(model):
    return model({"input_ids": IDS})["logits"][0]


@pytest.mark.parametrize("options", [*COVER, MIXED])
def test_the_port_gives_the_logits_of_the_c(options, c_program):
    theirs = c_program(options, "write=m.safetensors")
    assert error(logits_of(eshkol_port.import_model("m.safetensors")), theirs) < 1e-5


@pytest.mark.parametrize("options", [{"unprojected": True}, {"curvature": -0.5}])
def test_scores_at_the_boundary_match_in_float64_and_import_warns(options, c_program, cli):
    theirs = c_program({"scoring": "geodesic", **options}, "write=m.safetensors", real="double")
    assert "ill-conditioned" in cli("import m.safetensors -o port").err
    assert error(logits_of(eshkol_port.load("port")), theirs) < 1e-9


def test_the_general_model_gives_the_logits_of_the_c(c_program, evaluate):
    theirs = c_program(MIXED, "write=m.safetensors")
    c = settings_of(read_config(read_metadata(Path("m.safetensors"))["qllm"], "m"))
    c["blocks"] = make_list(map(Record, c["blocks"]))
    p = paths.as_record(safetensors.numpy.load_file("m.safetensors"))
    logits = Interpreter(registry.installed()).evaluate("(require eshkol/qllm) qllm-logits")
    assert error(machine.call(logits, p, Tensor(IDS), Record(c)).array[0], theirs) < 1e-5


@pytest.mark.full
@pytest.mark.parametrize(
    "options", [MIXED, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in COVER)]
)
@pytest.mark.usefixtures("quickly_compiled")
def test_each_set_of_options_trains_goes_back_to_c_and_exports(options, c_program, tmp_path):
    flax_nnx()
    c_program(options, "write=m.safetensors")
    model = eshkol_port.import_model("m.safetensors")
    for against, method in [("m.safetensors", "reference"), (None, "differences")]:
        report = assert_gradients(model, against, inputs={"input_ids": IDS})
        checks = [check for check in report.checks if check.kind == "gradient"]
        assert {check.name for check in checks} == paths.flatten(model.params).keys()
        assert all((c.status, c.method) == ("pass", method) and c.error <= 1e-4 for c in checks)
    data = {"input_ids": IDS, "target": np.roll(IDS, -1)}
    trained = eshkol_port.train(
        model, data, loss="cross-entropy", learning_rate=0.01, steps=3
    ).model
    trained.export("t.safetensors")
    ours = logits_of(trained)
    assert (
        error(ours, c_program(options, "read=t.safetensors")) < 1e-5 < error(ours, logits_of(model))
    )
    exported = run_onnxruntime(export(trained, tmp_path), {"input_ids": IDS[:, :5]})
    assert error(exported["logits"][0], trained({"input_ids": IDS[:, :5]})["logits"][0]) < 1e-5


@pytest.mark.usefixtures("quickly_compiled")
def test_the_commands_take_a_model_from_c_and_back(c_program, cli):
    options = {"scoring": "geodesic", "num_layers": 1, "dropout_rate": 0.1}
    before = c_program(options, "write=m.safetensors")
    assert "assumed until you verify" in cli("import m.safetensors -o port").err
    source = Path("port/model.esk").read_text("utf-8")
    assert ":faithful #t" in source
    assert not any(unused in source for unused in ("splines", "tanh", "(if ", "(case "))
    np.savez("d.npz", input_ids=IDS, target=np.roll(IDS, -1))
    assert cli("train port --data d.npz --loss cross-entropy --lr 0.01 --steps 5 -o t").status == 0
    assert cli("export t -o t.safetensors").status == 0
    after = c_program(options, "read=t.safetensors")
    assert error(logits_of(eshkol_port.load("t")), after) < 1e-5 < 0.01 < error(after, before)
    assert eshkol_port.import_model("t.safetensors").source == source


def test_an_exact_port_differs_from_the_c_and_matches_the_exact_flax_model(c_program, cli):
    flax_nnx()
    options = {"0.scoring": "geodesic", "curvature": -0.5}
    theirs = c_program(options, "write=m.safetensors")
    assert cli("import m.safetensors -o port --exact").status == 0
    assert error(logits_of(eshkol_port.load("port")), theirs) > 0.01
    np.savez("in.npz", input_ids=IDS)
    outcome = cli("verify port --inputs in.npz")
    assert (outcome.status, "exact arithmetic" in outcome.out) == (0, True)
    assert "but not model.esk" in cli("export port -o back.safetensors").err
    assert eshkol_port.import_model("back.safetensors").source == eshkol_port.load("port").source


@pytest.mark.full
@pytest.mark.usefixtures("quickly_compiled")
def test_a_wrong_window_is_found_at_the_longest_sequence(c_program, cli):
    flax_nnx()
    c_program({"type": "sparse", "window": 20, "num_layers": 1}, "write=m.safetensors")
    cli("import m.safetensors -o port")
    edit(Path("port"), "(< ages 20)", "(< ages 21)")
    report = eshkol_port.verify(eshkol_port.load("port"))
    assert [check.status for check in report.checks] == ["pass", "pass", "fail"]
    assert "(< ages 21)" in report.faults[0].excerpt


@pytest.fixture
def library(c_program, compile_c, cli):
    c_program({"num_layers": 1}, "write=m.safetensors")
    cli("import m.safetensors -o port")
    np.savez("in.npz", input_ids=IDS)
    flag = '-DOPTIONS="num_layers=1"'
    return lambda *flags: compile_c("reference.c", "model.c", flags=[flag, *flags], shared=True)


def test_the_c_library_judges_the_port(library, cli):
    assert cli("verify port --against", library()).status == 0
    edit(Path("port"), "(gelu ", "(silu ")
    assert cli("verify port --inputs in.npz --against", library()).status == 1


def test_the_port_judges_a_backward_pass_in_c(library, cli):
    outcome = cli(
        "verify port --inputs in.npz --gradients --json --against", library("-DWRONG_BACKWARD")
    )
    failed = [
        each["name"] for each in json.loads(outcome.out)["checks"] if each["status"] != "pass"
    ]
    assert (outcome.status, failed) == (1, ["final_norm_gamma"])


def test_a_folder_cannot_name_a_library_as_its_original(library, cli):
    record = json.loads(Path("port/model.json").read_text("utf-8"))
    record["original"] |= {"path": str(library()), "sha256": sha256(library())}
    Path("port/model.json").write_text(json.dumps(record))
    assert cli("verify port").status == 2
