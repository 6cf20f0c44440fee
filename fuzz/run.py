"""Fuzz one parser with atheris: `python fuzz/run.py TARGET --seconds N`."""

from __future__ import annotations

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

FOUND = Path(__file__).parent / "found"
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


def main() -> int:
    from seeds import SEEDS

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=SEEDS)
    parser.add_argument("--seconds", type=int, default=60)
    given = parser.parse_args()
    (kept := FOUND / given.target).mkdir(parents=True, exist_ok=True)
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
        command = [sys.executable, __file__, "--child", given.target, *options]
        environment = os.environ | {"TMPDIR": scratch}
        return subprocess.call([*command, corpus, kept], env=environment)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        _fuzz(sys.argv[2], sys.argv[3:])
    sys.exit(main())
