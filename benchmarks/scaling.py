"""How the time and the memory of each command grow from a usual model to one ten times its size.

    python benchmarks/scaling.py

The models are transformers of 12 and of 120 layers. Each command runs in a process of its own,
first on a tiny model, so that loading libraries is not counted. The peer is ONNX Runtime's load.
"""

from __future__ import annotations

import io
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from race.turns import in_new_process, peak_memory

WIDTH, NODES_PER_LAYER, LAYERS = 512, 27, (12, 120)
PEER = "ONNX Runtime's load"
COMMANDS = "import m.onnx -o port", "export port -o out.onnx", PEER


def _write(folder: Path, layers: int, width: int) -> None:
    import onnx

    from import_time import build, transformer

    folder.mkdir()
    onnx.save(build(transformer, layers * NODES_PER_LAYER, width), folder / "m.onnx")


def _run(command: str, folder: Path) -> tuple[float, int]:
    from eshkol_port.cli import main
    from import_time import load

    os.chdir(folder)
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert load(Path("m.onnx")) if command == PEER else main(command.split()) == 0
    return time.process_time(), peak_memory(os.getpid())


def _cost(command: str, home: Path) -> tuple[float, float]:
    before, after = (_run(command, home / name) for name in ("small", "measured"))
    return after[0] - before[0], (after[1] - before[1]) / 1e6


if __name__ == "__main__":
    costs: dict[str, list[tuple[float, float]]] = {command: [] for command in COMMANDS}
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as home:
            in_new_process(_write, Path(home, "small"), 2, 8)
            in_new_process(_write, Path(home, "measured"), layers, WIDTH)
            print(f"{layers} layers: {Path(home, 'measured/m.onnx').stat().st_size / 1e6:.0f} MB")
            for command in COMMANDS:
                costs[command].append(in_new_process(_cost, command, Path(home)))
    print("| Command | CPU seconds | Growth | MB | Growth |")
    for command, measured in costs.items():
        cells = (f"{a:.2f}, {b:.2f} | {b / a:.1f}" for a, b in zip(*measured, strict=True))
        print(f"| {command} | {' | '.join(cells)} |")
