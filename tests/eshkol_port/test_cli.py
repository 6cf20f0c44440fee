import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from support.models import assert_same_outputs, edit, parse, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

TRAIN = "train tiny --data data.npz --loss cross-entropy --steps 20 --lr 0.003"


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)


def test_help_does_not_import_jax():
    done = python(
        "import sys; from eshkol_port.cli import main; main(['--help']); main(['train', '--help'])"
        "; sys.exit('jax' in sys.modules)"
    )
    assert done.returncode == 0
    assert "demo" in done.stdout


def test_a_quick_start_leaves_the_collector_to_close_a_programs_file(cli):
    Path("a.esk").write_text('(define out (open-output-file "a.txt")) (display "kept" out)')
    done = python(
        "import gc; from eshkol_port.cli import main; main(['run', 'a.esk'])"
        "; print(gc.isenabled(), gc.get_freeze_count() > 100_000)"
    )
    assert (done.stdout, Path("a.txt").read_text()) == ("True True\n", "kept")


def test_the_whole_path_needs_neither_the_original_nor_onnxruntime(cli, tiny):
    Path("tiny.onnx").unlink()
    lines = [f"{TRAIN} -o tuned", "run tuned --inputs data.npz -o y.npz", "export tuned -o t.onnx"]
    done = python(
        "import sys; sys.modules['onnxruntime'] = None; from eshkol_port.cli import main"
        f"; sys.exit(any(main(line.split()) for line in {lines}))"
    )
    assert done.returncode == 0, done.stderr
    before, after = map(float, done.stdout.splitlines()[0].split(": ")[1].split(" -> "))
    assert after < before / 2
    feed = {name: x for name, x in np.load("data.npz").items() if name != "target"}
    assert_same_outputs(dict(np.load("y.npz")), run_onnxruntime("t.onnx", feed))


def test_verify_exits_1_after_an_edit_and_prints_json(cli, tiny):
    assert cli("verify tiny --inputs data.npz").status == 0
    edit(tiny, "(gelu ", "(relu ")
    outcome = cli("verify tiny --inputs data.npz --json")
    assert outcome.status == 1
    assert json.loads(outcome.out)["checks"][0]["status"] == "fail"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("import absent.onnx -o new/out", "absent.onnx"),
        ("import notes.txt -o out", "not a model in a known format"),
        ("import odd.onnx -o out", "Blur (com.example, opset 1): 1 node\n  Warp (com.example"),
        ("import tiny.onnx -o tiny", "--force"),
        ("import tiny.onnx -o out --from keras", "no importer named keras"),
        ("run tiny -o out.npz", "--inputs IN.npz"),
        ("run tiny --inputs partial.npz -o out.npz", "attention_mask (i64 [batch sequence]) is"),
        ("run tiny --inputs unequal.npz -o out.npz", "sequence is 3 in the input input_ids"),
        ("run tiny --inputs notes.txt -o out.npz", "not an .npz file"),
        ("run tiny --inputs data.npz -o notes.txt", "--force"),
        ("run tiny.onnx --inputs data.npz", "eshkol-port import"),
        ("run absent.esk", "absent.esk"),
        ("export tiny -o tiny.onnx", "--force"),
        ("verify tiny --against notes.txt", "not a model"),
        ("verify tiny --allow network", "cannot allow network"),
        (f"{TRAIN} -o tiny", "--force"),
        (f"{TRAIN} -o notes.txt/out", "cannot write notes.txt/out"),
        ("train tiny --data partial.npz --loss mse -o out", "attention_mask"),
        ("demo -o tiny", "not empty"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(line, expected, cli, tiny):
    Path("notes.txt").write_text("mine")
    odd = parse("(float[2] x) => (float[2] y) {a = com.example.Blur(x)  y = com.example.Warp(a)}")
    odd.opset_import.add(domain="com.example", version=1)
    onnx.save(odd, "odd.onnx")
    np.savez("partial.npz", input_ids=np.ones((1, 3), int))
    np.savez("unequal.npz", input_ids=np.ones((1, 3), int), attention_mask=np.ones((1, 4), int))
    before = files()
    outcome = cli(line)
    assert (outcome.status, outcome.out, outcome.err.count("error[")) == (2, "", 1)
    assert outcome.err.startswith("error[")
    assert expected in outcome.err
    assert files() == before


def test_a_run_that_diverges_exits_1_and_saves_nothing(cli, tiny):
    assert cli(f"{TRAIN} --optimizer sgd --lr 1e30 -o out").status == 1
    assert not Path("out").exists()


def test_force_replaces_an_output(cli, tiny):
    Path("out.onnx").write_text("old")
    assert cli("export tiny -o out.onnx --force").status == 0
    onnx.checker.check_model("out.onnx")


@pytest.mark.parametrize("target", ["tiny --inputs data.npz", "tiny/model.esk"])
def test_a_model_that_opens_a_file_is_refused_but_a_program_may(target, cli, tiny):
    attempt = '(call-with-output-file "made.txt" (lambda (port) (display "hi" port)))'
    edit(tiny, "(provide forward)", f"(provide forward) {attempt}")
    assert cli(f"run {target}").status == 2
    assert not Path("made.txt").exists()
    Path("mine.esk").write_text(attempt)
    assert cli("run mine.esk").status == 0
    assert Path("made.txt").read_text() == "hi"


@pytest.mark.parametrize("target", ["tiny", "tiny.onnx"])
def test_inspect_describes_a_folder_or_a_file(target, cli, tiny):
    count = sum(np.prod(each.dims) for each in onnx.load("tiny.onnx").graph.initializer)
    assert f"{count:,} numbers" in cli(f"inspect {target} --weights").out
    assert json.loads(cli(f"inspect {target} --json").out)["outputs"] == {"logits": "f32 [batch 2]"}


def test_inspect_tells_a_fault_from_a_source_that_cannot_be_recorded(cli, tiny):
    edit(tiny, "(gather x 0 :axis 1)", '(begin (display "hi") (gather x 0 :axis 1))')
    outcome = cli("inspect tiny")
    assert outcome.status == 0
    assert "unknown: display" in outcome.out
    edit(tiny, "p.key", "p.kye")
    outcome = cli("inspect tiny")
    assert outcome.status == 2
    assert "has no field kye" in outcome.err


def test_help_shows_no_value_after_a_flag(cli):
    lines = [line for line in cli("verify --help").out.splitlines() if "--gradients" in line]
    assert lines
    assert "<bool>" not in lines[0]
