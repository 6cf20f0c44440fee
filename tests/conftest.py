import gc
import os
import shutil
from dataclasses import dataclass

import hypothesis
import jax
import numpy as np
import onnx
import pytest

from eshkol_demo import transformer
from eshkol_lang.interpreter import Interpreter
from eshkol_port import import_model
from eshkol_port.cli import main

# Most of these tests' time is compiling, and XLA's older code generator takes a third less.
# Newer releases lack it, and end the process at a flag that they do not know.
OLDER_GENERATOR = "--xla_cpu_use_fusion_emitters=false " * (jax.__version_info__ < (0, 11, 1))
os.environ.setdefault("XLA_FLAGS", OLDER_GENERATOR + "--xla_cpu_parallel_codegen_split_count=1")
os.environ["ESHKOL_PORT_CACHE"] = "off"
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    """Python would spend a tenth of the run looking for garbage among the imported modules."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def evaluate():
    """Evaluate Eshkol text in 64 bits, as the command line does."""
    with jax.enable_x64(True):
        yield Interpreter().evaluate


@pytest.fixture
def quickly_compiled(monkeypatch):
    """Turn off XLA's optimizations, for a test that is nearly all compiling, and its children."""
    flag = "jax_disable_most_optimizations"
    monkeypatch.setenv(flag.upper(), "1")
    before = jax.config.read(flag)
    jax.config.update(flag, True)
    yield
    jax.config.update(flag, before)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command line in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(line, *more):
        capsys.readouterr()
        status = main([*line.split(), *map(str, more)])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def _tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    onnx.save(transformer.build(np.random.default_rng(0)), folder / "tiny.onnx")
    import_model(folder / "tiny.onnx").save(folder / "tiny")
    random = np.random.default_rng(1)
    ids = random.integers(0, transformer.VOCABULARY, (8, 5))
    mask = (np.arange(5) < random.integers(1, 6, (8, 1))).astype("int64")
    np.savez(folder / "data.npz", input_ids=ids, attention_mask=mask, target=ids[:, 0] % 2)
    return folder


@pytest.fixture
def tiny(_tiny, tmp_path):
    """Put `tiny.onnx`, its port `tiny` and `data.npz` in the test's folder; return the port."""
    shutil.copytree(_tiny, tmp_path, dirs_exist_ok=True)
    return tmp_path / "tiny"
