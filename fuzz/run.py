"""Fuzz one parser: `python fuzz/run.py TARGET --seconds N`."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

HERE = Path(__file__).resolve().parent
SECONDS_FOR_ONE, MEGABYTES, LONGEST_INPUT = 5, 1024, 8192

# Only these give coverage. JAX and the like would take minutes to instrument.
_WATCHED = [
    "eshkol_import_onnx",
    "eshkol_import_qllm",
    "eshkol_lang",
    "eshkol_port",
    "eshkol_qllm",
    "eshkol_tensor_files",
]


def _fuzz(target: str, options: list[str]) -> None:
    """libFuzzer ends the process itself, so this runs in a child, and the parent tidies up."""
    atheris = importlib.import_module("atheris")
    with atheris.instrument_imports(include=_WATCHED):
        import targets

    atheris.Setup([sys.argv[0], *options], partial(targets.run, target))
    atheris.Fuzz()


def _fuzzer(target: str, scratch: str) -> list[str | Path]:
    """Return a command that takes libFuzzer's options."""
    if not (source := HERE / f"{target}.c").exists():
        return [sys.executable, HERE / "run.py", "--child", target]
    program, include = Path(scratch, target), HERE.parent / "qllm" / "eshkol_qllm"
    checks = ["-fsanitize=fuzzer,address,undefined", "-fno-sanitize-recover=all"]
    subprocess.check_call(["clang", "-g", "-O1", *checks, f"-I{include}", source, "-o", program])
    return [program]


def main() -> int:
    from seeds import SEEDS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=SEEDS)
    parser.add_argument("--seconds", type=int, default=60)
    given = parser.parse_args()
    (kept := HERE / "found" / given.target).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        for number, seed in enumerate(SEEDS[given.target]()):
            (corpus / f"seed-{number}").write_bytes(seed)
        options = [
            f"-max_total_time={given.seconds}",
            f"-timeout={SECONDS_FOR_ONE}",
            f"-rss_limit_mb={MEGABYTES}",
            f"-max_len={LONGEST_INPUT}",
            f"-artifact_prefix={kept}/",
        ]
        command = [*_fuzzer(given.target, scratch), *options, corpus, kept]
        return subprocess.call(command, cwd=scratch, env=os.environ | {"TMPDIR": scratch})


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        _fuzz(sys.argv[2], sys.argv[3:])
    sys.exit(main())
