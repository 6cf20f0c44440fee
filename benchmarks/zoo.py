"""Take each model of the zoo through import, verify, a training step and export.

    python benchmarks/zoo.py FOLDER [NAME …]            the table of docs/porting.md
    python benchmarks/zoo.py FOLDER --times [NAME …]    exports beside originals, in ONNX Runtime

The originals are built in FOLDER, unless they are there. They need PyTorch and the hub.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import eshkol_port
from onnx_graphs import node_count, stripped
from zoo_models import EXPORTERS, ZOO, Axes, build, sample

SIZES = ((1, 3), (2, 5))
"""Each is a batch size and a length."""
TIMED_SIZE = (1, 64)
TIMED_SECONDS = 6


@dataclass(frozen=True)
class Shape:
    """Lines of source: of the port, of a copy without names, and of the export's port."""

    lines: int
    stripped_lines: int
    exported_lines: int
    nodes: int
    exported_nodes: int


def inputs_of(path: Path) -> dict[str, Axes]:
    """The exporters keep the names of the free axes."""
    graph = onnx.load(path, load_external_data=False).graph
    axes = ((value.name, value.type.tensor_type.shape.dim) for value in graph.input)
    return {name: [axis.dim_value or axis.dim_param for axis in dims] for name, dims in axes}


def shape_of(model: eshkol_port.Model, original: Path, scratch: Path) -> Shape:
    paths = scratch / "stripped.onnx", scratch / "export.onnx"
    onnx.save(stripped(onnx.load(original)), paths[0])
    model.export(paths[1], force=True)
    sources = [model.source, *(eshkol_port.import_model(path).source for path in paths)]
    graphs = (onnx.load(path, load_external_data=False) for path in (original, paths[1]))
    return Shape(*(source.count("\n") for source in sources), *map(node_count, graphs))


def verified(model: eshkol_port.Model, original: Path) -> float:
    """Return the largest error of a gradient. Any check that does not pass is an error."""
    errors = []
    for size in SIZES:
        inputs = sample(inputs_of(original), *size)
        report = eshkol_port.verify(model, inputs=inputs, gradients=True)
        if report.verdict != "pass":
            raise AssertionError(str(report))
        errors += [check.error or 0 for check in report.checks if check.kind == "gradient"]
    return max(errors)


def trained_and_exported(model: eshkol_port.Model, original: Path, scratch: Path) -> None:
    """One step must lower the loss, and the export must then verify against the trained port."""
    inputs = sample(inputs_of(original), *SIZES[-1])
    first = next(iter(model(inputs).values()))
    data = {**inputs, "target": first / 2}
    training = eshkol_port.train(model, data, loss="mse", steps=1, learning_rate=1e-7)
    if not training.loss_after < training.loss_before:
        raise AssertionError(f"the loss went from {training.loss_before} to {training.loss_after}")
    training.model.export(scratch / "trained.onnx", force=True)
    report = eshkol_port.verify(training.model, scratch / "trained.onnx", inputs=inputs)
    if report.verdict != "pass":
        raise AssertionError(str(report))


def time_ratio(original: Path, exported: Path) -> tuple[float, float]:
    """Return the median time of the original, and of the ratio within each pair of runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        for path in (original, exported)
    ]
    feed, pairs = sample(inputs_of(original), *TIMED_SIZE), list[list[float]]()
    while len(pairs) < 8 or sum(map(sum, pairs)) < TIMED_SECONDS:
        turn = 1 if len(pairs) % 2 else -1
        pairs.append([_seconds(session, feed) for session in sessions[::turn]][::turn])
    theirs, ratios = zip(*((a, b / a) for a, b in pairs[2:]), strict=True)
    return statistics.median(theirs), statistics.median(ratios)


def _seconds(session: onnxruntime.InferenceSession, feed: Mapping[str, np.ndarray]) -> float:
    start = time.perf_counter()
    session.run(None, feed)
    return time.perf_counter() - start


def row(original: Path, is_timed: bool) -> str:
    with tempfile.TemporaryDirectory() as folder:
        scratch, model = Path(folder), eshkol_port.import_model(original)
        if is_timed:
            model.export(scratch / "export.onnx")
            seconds, ratio = time_ratio(original, scratch / "export.onnx")
            return f"{1000 * seconds:.1f} ms | {ratio:.2f}"
        figures = " | ".join(map(str, vars(shape_of(model, original, scratch)).values()))
        error = verified(model, original)
        trained_and_exported(model, original, scratch)
        return f"{figures} | {error:.0e}"


if __name__ == "__main__":
    zoo, *names = (argument for argument in sys.argv[1:] if argument != "--times")
    # A process for each model gives its memory back.
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in names or ZOO:
            for exporter in EXPORTERS:
                path = pool.apply(build, (Path(zoo), name, exporter))
                figures = pool.apply(row, (path, "--times" in sys.argv))
                print(f"| {name} | {exporter} | {figures} |", flush=True)
