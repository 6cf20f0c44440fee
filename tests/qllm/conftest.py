import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

SOURCES = Path(__file__).parent / "c"
INCLUDE = Path(__file__).parents[2] / "qllm" / "eshkol_qllm"
STRICT = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"]


@pytest.fixture(scope="session")
def compile_c(tmp_path_factory):
    """Build a program or a shared library, once for the same arguments, and return its path.

    A source is a name in `tests/qllm/c` or an absolute path. `name` is the file's whole name.
    """
    if shutil.which("cc") is None:
        pytest.skip("needs a C compiler, cc")
    built = {}

    def build(*source_names, flags=(), shared=False, name=None):
        sources = tuple(SOURCES / source for source in source_names)
        key = (sources, tuple(flags), shared, name)
        if key not in built:
            stem = sources[0].stem
            target = tmp_path_factory.mktemp("c") / (name or (f"lib{stem}.so" if shared else stem))
            kind = ["-shared", "-fPIC"] if shared else []
            command = ["cc", *STRICT, f"-I{INCLUDE}", f"-I{SOURCES}", *kind, *sources, *flags]
            done = subprocess.run([*command, "-o", target, "-lm"], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            built[key] = target
        return built[key]

    return build


@pytest.fixture
def c_program(compile_c, cli):
    """Run the qLLM in C on a sequence, in the test's folder, and return its logits."""

    def run(options, *words, ids=(3, 1, 4, 1, 5, 9, 2, 6), real="float"):
        program = compile_c("main.c", "model.c", flags=[f"-DREAL={real}"])
        settings = [f"{name}={str(value).lower()}" for name, value in options.items()]
        command = [program, *settings, *words, f"ids={','.join(map(str, ids))}"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return np.loadtxt(done.stdout.splitlines(), ndmin=2)

    return run
