"""How the time and the memory of each command grow from a usual model to one ten times its size.

    python benchmarks/scaling.py

The models are transformers of 12 and of 120 layers. Each command runs in a process of its own, and
what the process needs for a model of one layer is taken off. The peer is ONNX Runtime's load.
"""

from __future__ import annotations

import io
import os
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from race.turns import in_new_process, peak_memory

WIDTH, NODES_PER_LAYER, LAYERS = 512, 27, (1, 12, 120)
PEER = "ONNX Runtime's load"
COMMANDS = "import m.onnx -o port", "check port", "export port -o out.onnx", PEER


def _write(path: Path, layers: int) -> None:
    import onnx

    from import_time import build, transformer

    onnx.save(build(transformer, layers * NODES_PER_LAYER, WIDTH), path)


def _cost(command: str, folder: str) -> tuple[float, int]:
    from eshkol_port.cli import main
    from import_time import load

    os.chdir(folder)
    start = time.process_time()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        assert load(Path("m.onnx")) if command == PEER else main(command.split()) == 0
    return time.process_time() - start, peak_memory(os.getpid())


def _cells(least: float, usual: float, large: float) -> str:
    return f"{usual:.1f}, {large:.1f} | {(large - least) / (usual - least):.1f}"


if __name__ == "__main__":
    costs: dict[str, list[tuple[float, int]]] = {command: [] for command in COMMANDS}
    for layers in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(_write, path := Path(folder, "m.onnx"), layers)
            print(f"{layers} layers: {path.stat().st_size / 1e6:.0f} MB", flush=True)
            for command in COMMANDS:
                costs[command].append(in_new_process(_cost, command, folder))
    linear = (LAYERS[2] - LAYERS[0]) / (LAYERS[1] - LAYERS[0])
    print(f"| Command | Seconds | Growth | MB | Growth | (linear is {linear:.1f})")
    for command, measured in costs.items():
        seconds, sizes = zip(*measured, strict=True)
        print(f"| {command} | {_cells(*seconds)} | {_cells(*(size / 1e6 for size in sizes))} |")
