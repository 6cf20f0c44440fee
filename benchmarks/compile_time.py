"""How long MiniLM's first training step takes to compile, beside the one written by hand in JAX.

    python benchmarks/compile_time.py FOLDER

FOLDER is that of `speed.py`. Each figure is from a new process. "In all" is the first step less a
later one, and so includes tracing, which no cache saves.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from race import workloads
from race.turns import in_new_process
from race.workloads import WORKLOADS, Workload

ROUNDS = 3


class _Watch:
    """It notes the ends of two steps, and what XLA takes from `start` on."""

    def __init__(self) -> None:
        import jax

        self.marks, self.in_xla = list[float](), 0.0
        jax.monitoring.register_event_duration_secs_listener(self._hear)

    def _hear(self, event: str, duration_secs: float, **_: Any) -> None:
        self.in_xla += duration_secs if self.marks and "backend_compile" in event else 0

    def starting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            self.marks = self.marks or [time.perf_counter()]
            return function(*arguments)

        return watched

    def report(self, _: Any) -> None:
        self.marks.append(time.perf_counter())
        if len(self.marks) == 3:
            raise StopIteration


def _measure(workload: Workload, cache: str | None) -> tuple[float, float]:
    """Without a cache, it is the turn of JAX."""
    from eshkol_port.training.stepping import Trainer
    from race import in_eshkol, in_jax

    os.environ["ESHKOL_PORT_CACHE"], watch = cache or "off", _Watch()
    owner, name = (Trainer, "step") if cache else (Workload, "batches")
    with patch.object(owner, name, watch.starting(getattr(owner, name))), suppress(StopIteration):
        (in_eshkol if cache else in_jax).train(workload, watch.report)
    start, first, second = watch.marks
    return watch.in_xla, (first - start) - (second - first)


def main(folder: Path) -> None:
    workload = replace(WORKLOADS[0], folder=folder)
    in_new_process(workloads.build, workload)
    found: dict[str, list[tuple[float, float]]] = {}
    for _ in range(ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            for name, each in {"JAX": None, "first process": cache, "second": cache}.items():
                found.setdefault(name, []).append(in_new_process(_measure, workload, each))
    medians = {name: [*map(statistics.median, zip(*x, strict=True))] for name, x in found.items()}
    for name, (in_xla, whole) in medians.items():
        ratios = in_xla / medians["JAX"][0], whole / medians["JAX"][1]
        print(f"{name:14} XLA {in_xla:.2f} s ({ratios[0]:.2f}),", end=" ")
        print(f"in all {whole:.2f} s ({ratios[1]:.2f})")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
