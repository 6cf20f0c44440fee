"""A run that is stopped, in any way, goes on to the same bits."""

import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from eshkol_port import EshkolError, load, train
from eshkol_port.training import checkpoints
from support import learners
from support.models import edit, handwritten, normal

pytestmark = pytest.mark.usefixtures("quickly_compiled")

DATA = {"x": normal(40, 3), "target": normal(40, 2, seed=1)}
OPTIONS = {"steps": 12, "batch_size": 6, "learning_rate": 0.02, "schedule": "cosine"}
COMMAND = "import sys; from eshkol_port.cli import main; sys.exit(main())"


def bits(model):
    return {path: np.asarray(x).tobytes() for path, x in model._weights.items()}


def interrupt_at(wanted):
    return lambda step, *_: signal.raise_signal(signal.SIGINT) if step == wanted else None


def in_float16(folder):
    body = "(define (forward p [x : (Tensor f16 [n 3])]) (matmul x p.w))"
    return load(handwritten(folder, body, w=normal(3, 2, dtype="float16")))


@pytest.mark.parametrize(
    ("make", "more"),
    [
        (learners.network, {"validation": 0.2, "patience": 9, "eval_every": 2, "accumulate": 2}),
        (in_float16, {}),
    ],
)
def test_ctrl_c_saves_and_the_run_goes_on_to_the_same_bits(make, more, tmp_path):
    model, options = make(tmp_path), OPTIONS | more | {"run_folder": tmp_path / "run"}
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt, match="step-7"):
        train(model, DATA, **options, progress=interrupt_at(7))
    with pytest.raises(EshkolError, match="holds an earlier run"):
        train(model, DATA, **options)
    with pytest.raises(EshkolError, match="differs in its data"):
        train(model, DATA | {"x": -DATA["x"]}, **options, resume=True)
    resumed = train(model, DATA, **options, resume=True)
    plain = train(model, DATA, **OPTIONS | more)
    assert bits(resumed.model) == bits(plain.model)
    assert (resumed.losses, resumed.loss_before) == (plain.losses, plain.loss_before)
    log = [*map(json.loads, (tmp_path / "run" / "log.jsonl").read_text().splitlines())]
    assert [(x["step"], x["loss"]) for x in log] == list(enumerate(plain.losses, 1))
    assert ElementTree.parse(tmp_path / "run" / "loss.svg").getroot().tag.endswith("svg")
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_loss_that_is_not_finite_leaves_the_last_good_state(cli, tmp_path):
    learners.affine(tmp_path, result="(exp (linear x p.dense))")
    line = "train handwritten --data data.npz --batch-size 1 --no-shuffle --lr 0.01"
    np.savez(
        "data.npz",
        x=np.repeat(np.float32([[0, 0, 1], [999] * 3, [-999] * 3]), [5, 1, 1], 0),
        target=np.ones((7, 2)),
    )
    outcome = cli(f"{line} -o out")
    assert (outcome.status, "first, exp gave an infinity" in outcome.err) == (1, True)
    (kept,) = Path("out.run").glob("step-*")
    assert str(kept) in outcome.err
    assert cli(f"{line} --steps {kept.name[5:]} -o good").status == 0
    assert bits(load(kept)) == bits(load("good"))
    assert sorted(x.name for x in Path().iterdir()) == [
        "data.npz",
        "good",
        "handwritten",
        "out.run",
    ]


@pytest.mark.parametrize("save_every", [None, 1])
def test_weights_that_blow_up_leave_the_state_before_them(save_every, tmp_path):
    model, options = learners.affine(tmp_path), {"optimizer": "sgd", "learning_rate": 1e6}
    with pytest.raises(EshkolError, match=r"after 3 steps(?s:.*)good state is .*step-2"):
        train(model, DATA, **options, run_folder=tmp_path / "run", save_every=save_every)
    assert max(x.name for x in tmp_path.glob("run/step-*")) == "step-2"
    assert bits(load(tmp_path / "run" / "step-2")) == bits(
        train(model, DATA, **options, steps=2).model
    )


def test_resuming_replaces_only_the_run_s_own_output(cli, tmp_path):
    learners.affine(tmp_path)
    np.savez("data.npz", **DATA)
    line = "train handwritten --data data.npz --resume -o out --steps"
    assert cli(line, 1).status == cli(line, 2, "--clip-norm", 1).status == 0
    edit(Path("out"), "(linear x p.dense)", "(relu (linear x p.dense))")
    assert "already exists" in cli(line, 3).err


def test_two_runs_do_not_share_a_folder(tmp_path):
    model, options = learners.affine(tmp_path), {"steps": 1, "run_folder": tmp_path / "run"}

    def second(*_):
        with pytest.raises(EshkolError, match="another run is using"):
            train(model, DATA, **options)

    assert train(model, DATA, **options, progress=second).losses
    assert (tmp_path / "run" / "log.jsonl").read_text()


def test_a_full_disk_loses_no_checkpoint(tmp_path, monkeypatch):
    model, options = learners.affine(tmp_path), OPTIONS | {"run_folder": tmp_path / "run"}

    def fill(path, *_):
        path.write_bytes(b"half")
        raise OSError(28, os.strerror(28))

    def at(step, *_):
        if step == 7:
            patch.setattr(checkpoints, "write_safetensors", fill)

    with monkeypatch.context() as patch, pytest.raises(EshkolError, match=r"space(?s:.*)step-6 is"):
        train(model, DATA, **options, save_every=3, progress=at)
    assert sorted(x.name for x in (tmp_path / "run").iterdir()) == ["log.jsonl", "step-3", "step-6"]
    assert bits(train(model, DATA, **options, resume=True).model) == bits(
        train(model, DATA, **OPTIONS).model
    )


def test_another_folder_with_the_run_s_name_is_left_alone(cli, tmp_path):
    learners.affine(tmp_path)
    np.savez("data.npz", **DATA)
    Path("out.run").mkdir()
    Path("out.run/notes.txt").write_text("mine")
    outcome = cli("train handwritten --data data.npz -o out --force")
    assert (outcome.status, [x.name for x in Path("out.run").iterdir()]) == (2, ["notes.txt"])


@pytest.mark.parametrize(
    "kills",
    [pytest.param(4, marks=pytest.mark.full), pytest.param(20, marks=pytest.mark.exhaustive)],
)
def test_a_run_that_is_killed_again_and_again_ends_with_the_same_bits(kills, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learners.network(tmp_path, width=20_000)
    np.savez("data.npz", **DATA)
    line = f"train handwritten --data data.npz --steps {30 * kills} --lr 0.001 --validation 0.2"
    command, draw, in_saves = [sys.executable, "-c", COMMAND, *line.split()], random.Random(0), 0
    resumed = [*command, "--save-every", "1", "--resume", "-o", "out"]
    for kill in range(kills):
        before = {*Path().glob("out.run/step-*")}
        with subprocess.Popen(resumed, stderr=subprocess.DEVNULL) as process:
            while {*Path().glob("out.run/step-*")} <= before and process.poll() is None:
                time.sleep(0.005)
            time.sleep(draw.uniform(0, 0.1))
            while kill % 2 and not Path("out.run/.unfinished").exists() and process.poll() is None:
                pass
            process.kill()
        assert process.returncode == -signal.SIGKILL
        in_saves += Path("out.run/.unfinished").exists()
    for each in (resumed, resumed, [*command, "-o", "plain"]):
        subprocess.run(each, check=True, capture_output=True)
    assert in_saves
    assert (
        Path("out/weights.safetensors").read_bytes()
        == Path("plain/weights.safetensors").read_bytes()
    )
