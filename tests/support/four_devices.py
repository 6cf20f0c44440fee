"""Programs run on four simulated CPUs. JAX fixes its devices as it starts, hence a subprocess."""

import json
import os
import subprocess
import sys

import jax
import numpy as np

from eshkol_lang.data import Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.writer import display
from eshkol_lang.transforms import trees


def run_on_four_devices(setup, programs):
    """Return for each program its `text`, or its error's, and what its tensors hold where."""
    flags = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4", "JAX_PLATFORMS": "cpu"}
    ran = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps([f"{setup} {each}" for each in programs]),
        env=os.environ | flags,
        capture_output=True,
        text=True,
        check=False,
    )
    assert ran.returncode == 0, ran.stderr
    return dict(zip(programs, json.loads(ran.stdout), strict=True))


def _outcome(program):
    try:
        value = Interpreter().evaluate(program)
    except EshkolError as error:
        return {"text": f"{error.code}: {error.message}"}
    arrays = [each.array for each in trees.walk(value) if isinstance(each, Tensor)]
    pieces = (getattr(x, "addressable_shards", ()) for x in arrays)
    return {
        "text": display(value),
        "arrays": [np.asarray(x).tolist() for x in arrays],
        "pieces": [[[each.device.id, each.data.size] for each in some] for some in pieces],
    }


if __name__ == "__main__":
    with jax.enable_x64(True):
        json.dump([*map(_outcome, json.load(sys.stdin))], sys.stdout)
