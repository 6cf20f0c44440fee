"""Training on simulated devices, and in several processes."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_port import load
from support import learners
from support.models import normal

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("quickly_compiled")]

MAIN = [sys.executable, "-c", "import sys; from eshkol_port.cli import main; sys.exit(main())"]
TRAIN = "train handwritten --data data.npz --lr 0.01 --clip-norm 1 --validation 0.25"
SHARES = """
import gc, jax, eshkol_port
jax.config.update("jax_num_cpu_devices", 4)
model, held = eshkol_port.load("handwritten"), [0] * 4

def note(*_):
    gc.collect()
    for array in jax.live_arrays():
        for shard in array.addressable_shards if len(array.devices()) == 4 else ():
            held[shard.device.id] += shard.data.nbytes

for shards in (False, True):
    eshkol_port.train(model, "data.npz", steps=1, devices=4, shard_weights=shards, progress=note)
    print(max(held))
    held[:] = [0] * 4
"""


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learners.network(tmp_path, width=512)
    np.savez("data.npz", x=normal(44, 3), target=normal(44, 2, seed=1))


def started(line):
    return subprocess.Popen([*MAIN, *line.split()], stderr=subprocess.PIPE, text=True)


def pair(options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = f"--coordinator 127.0.0.1:{probe.getsockname()[1]} --processes 2"
    return [started(f"{TRAIN} {options} {place} --process-id {n}") for n in range(2)]


def finish(*processes):
    for each in processes:
        errors = each.communicate(timeout=120)[1]
        assert each.returncode == 0, errors


def losses(folder):
    log = [*map(json.loads, Path(folder, "log.jsonl").read_text().splitlines())]
    return [x["loss"] for x in log] + [x["validation"]["loss"] for x in log if "validation" in x]


@pytest.mark.parametrize("way", ["--devices 4", "--devices 4 --shard-weights", "processes"])
def test_the_losses_are_one_device_s(way, cli):
    assert cli(f"{TRAIN} --steps 20 -o one").status == 0
    if way == "processes":
        finish(*pair("--steps 9 --shard-weights --save-every 4 -o many"))
        finish(*pair("--steps 20 --resume -o many"))
    else:
        finish(started(f"{TRAIN} --steps 20 {way} -o many"))
    assert_allclose(losses("many")[:20], losses("one")[:20], rtol=1e-5)
    assert_allclose(losses("many")[-1], losses("one")[-1], rtol=1e-5)
    assert_allclose(*(load(x).params["layers"][1]["weight"] for x in ("many", "one")), atol=1e-5)


def test_each_of_four_devices_holds_a_quarter_of_sharded_weights():
    printed = subprocess.run([sys.executable, "-c", SHARES], check=True, stdout=subprocess.PIPE)
    copied, sharded = map(int, printed.stdout.split())
    assert 0.25 <= sharded / copied < 0.26


@pytest.mark.parametrize("dying", [1, 0])
def test_a_process_that_dies_stops_the_other_with_a_message(dying):
    processes, log = pair("--steps 1000000 -o out"), Path("out.run/log.jsonl")
    try:
        while not (log.exists() and log.read_text()) and processes[0].poll() is None:
            time.sleep(0.05)
        processes[dying].kill()
        errors = processes[1 - dying].communicate(timeout=90)[1]
    finally:
        for each in processes:
            each.kill()
            each.communicate()
    assert processes[1 - dying].returncode == 1
    assert "another process of this run has stopped" in errors
    assert "Traceback" not in errors
