"""What is done for speed changes no result, and leaves the model as it was."""

import json
import os
import subprocess
import sys
import tempfile
import zlib

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import eshkol_port
from eshkol_port import EshkolError, tuning
from eshkol_port.model import parking
from support import learners
from support.models import handwritten, normal

SIBLINGS = """(define (forward p [x : (Tensor f32 [n 64])])
                (* (linear x p.a) (sum (tanh (linear x p.b)) 1 :keepdim #t)))"""
COUNTING = """
import sys, jax, numpy, eshkol_port
eshkol_port.tune()
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
model, data = eshkol_port.load("tiny"), numpy.load("data.npz")
logits = model({name: data[name] for name in model.input_names})
print(sum(event.endswith("cache_hits") for event in events), logits["logits"].tobytes().hex())
"""


@pytest.fixture
def siblings(tmp_path):
    return eshkol_port.load(handwritten(tmp_path, SIBLINGS, a=normal(64, 48), b=normal(64, 40)))


def assert_right(model, rows):
    x, p = normal(rows, 64), jax.tree.map(np.float64, model.params)
    expected = x @ p["a"] * np.tanh(x @ p["b"]).sum(1, keepdims=True)
    assert_allclose(model({"x": x})["output"], expected, rtol=1e-4, atol=1e-3)


@pytest.fixture
def compiled():
    """The names of the functions that XLA compiles during the test."""
    names = []

    def hear(event, _, fun_name=""):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(hear)
    yield names
    jax.monitoring.unregister_event_duration_listener(hear)


def test_copies_of_weights_serve_every_size_and_only_their_own_model(siblings, compiled):
    for rows in (300, 2, 1, 300, 5, 1):
        assert_right(siblings, rows)
    assert [copy.paths for copy in siblings._copies] == [("a", "b")]
    assert compiled.count("jit(_arranged)") == 4
    assert_right(siblings.with_params(jax.tree.map(lambda x: x + 1, siblings.params)), 2)
    data = {"x": normal(8, 64), "target": normal(8, 48)}
    assert_right(eshkol_port.train(siblings, data, learning_rate=0.1, steps=2).model, 2)
    assert_right(siblings, 2)


def test_running_changes_neither_the_folder_nor_the_export(siblings, tmp_path):
    def written(name):
        siblings.save(tmp_path / name)
        siblings.export(tmp_path / name / "model.onnx")
        return {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()}

    before = written("before")
    assert_right(siblings, 2)
    assert written("after") == before


def test_inputs_are_still_checked_after_good_ones(siblings):
    assert_right(siblings, 2)
    for wrong in ({"x": normal(2, 63)}, {"x": normal(2, 64), "y": normal(1)}, {}):
        with pytest.raises(EshkolError, match="input"):
            siblings(wrong)


def test_an_optional_input_may_be_left_out_twice(tmp_path):
    body = """(define (forward p [x : (Tensor f32 [n])] [more : (Optional (Tensor f32 [n]))])
                (if more (+ x more) x))"""
    model = eshkol_port.load(handwritten(tmp_path, body))
    for _ in range(2):
        assert_array_equal(model({"x": normal(2)})["output"], normal(2))


@pytest.mark.parametrize("has_room", [True, False])
def test_parked_weights_are_the_same_weights(siblings, has_room, monkeypatch):
    data, before = {"x": normal(8, 64), "target": normal(8, 48)}, siblings.params
    expected = eshkol_port.train(siblings, data, steps=3)
    monkeypatch.setattr(parking, "_WORTH_PARKING", 0)
    if not has_room:
        monkeypatch.setattr(tempfile, "tempdir", "no such folder")
    assert eshkol_port.train(siblings, data, steps=3).losses == expected.losses
    assert (siblings.params["a"] is not before["a"]) == has_room
    jax.tree.map(assert_array_equal, siblings.params, before)
    assert_right(siblings, 2)


def test_batches_of_random_lengths_compile_the_model_at_most_eight_times(tmp_path, rng, compiled):
    lengths = (2 ** rng.uniform(1, 9, 200)).astype(int)
    lines = (json.dumps({"input_ids": rng.integers(0, 10, n).tolist()}) for n in lengths)
    (tmp_path / "data.jsonl").write_text("\n".join(lines))
    eshkol_port.train(learners.bigrams(tmp_path), tmp_path / "data.jsonl", batch_size=1, steps=200)
    assert 5 <= compiled.count("jit(_arranged)") <= 8


@pytest.mark.full
@pytest.mark.usefixtures("quickly_compiled")
def test_a_second_process_takes_its_code_from_the_cache(tiny):
    def run(cache):
        settings = {
            "ESHKOL_PORT_CACHE": str(cache),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command, environment = [sys.executable, "-c", COUNTING], os.environ | settings
        done = subprocess.run(
            command, cwd=tiny.parent, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, "")
        hits, logits = done.stdout.split()
        return int(hits) > 0, logits

    has_hit, logits = run(cache := tiny.parent / "a cache")
    assert not has_hit
    assert run(cache) == (True, logits)
    for entry in cache.glob("*/*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    for unusable in (cache, "off", tiny / "model.esk"):
        assert run(unusable) == (False, logits)
    assert not (tiny.parent / "off").exists()
    assert run(cache) == (True, logits)


def test_the_cache_loses_what_is_cut_short_or_old_even_while_another_process_tidies(
    tmp_path, monkeypatch
):
    (folder := tmp_path / "xla").mkdir()
    whole = zlib.compress(bytes(range(256)))
    entries = {"old": whole, "new": whole, "cut": whole[:-1], "empty": b""}
    for time, (name, content) in enumerate(entries.items()):
        (folder / f"{name}-cache").write_bytes(content)
        os.utime(folder / f"{name}-cache", (time, time))
    (folder / "gone-cache").symlink_to("removed meanwhile")
    monkeypatch.setenv("ESHKOL_PORT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_CACHE_BYTES", len(whole))
    assert tuning._cache_folder() == folder
    assert [x.name for x in folder.glob("*-cache") if x.exists()] == ["new-cache"]


@pytest.mark.parametrize(
    "command", ["run tiny --inputs data.npz", "verify tiny", "train tiny --data data.npz -o new"]
)
def test_a_device_that_is_not_there_is_refused(command, cli, tiny):
    outcome = cli(f"{command} --device cuda:9")
    assert outcome.status == 2
    assert "there is no device cuda:9" in outcome.err
    assert "cpu:0" in outcome.err
    assert not [*tiny.parent.glob("new*")]


@pytest.mark.full
def test_a_program_runs_on_the_chosen_device(tmp_path):
    program = tmp_path / "where.esk"
    program.write_text("(require eshkol/xla) (display (device-of ((jit exp) (ones [100]))))")
    command = [sys.executable, "-m", "eshkol_port", "run", program, "--device", "cpu:1"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    assert subprocess.check_output(command, env=environment, text=True) == "cpu:1"
