"""The time and peak memory of a port, forward and in training, beside its peers.

    python benchmarks/speed.py FOLDER [WORKLOAD …]

FOLDER keeps the models. Every contender may use all of the process's cores: choose them with
`taskset`. It needs Linux, a C++ compiler for `torch.compile`, and the packages of `.ci/run`.
"""

from __future__ import annotations

import argparse
import importlib
import statistics
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from race import workloads
from race.turns import Contender, Runner, in_new_process
from race.workloads import WORKLOADS, Report, Workload

OURS = "eshkol-port"
_TURN_SECONDS = 0.25
_OUTPUTS_WITHIN, _FALL_WITHIN = 1e-4, 0.02


def _run(target: str, workload: Workload, report: Report, **options: Any) -> None:
    """A contender's library is imported only in its own process."""
    module, name = target.split(".")
    getattr(importlib.import_module(f"race.{module}"), name)(workload, report, **options)


CONTENDERS: dict[str, dict[str, Contender]] = {
    "forward": {
        OURS: partial(_run, "in_eshkol.forward"),
        "onnxruntime": partial(_run, "from_onnx.in_onnx_runtime"),
        "jax": partial(_run, "in_jax.forward"),
        "pytorch": partial(_run, "in_pytorch.forward"),
        "torch.compile": partial(_run, "in_pytorch.forward", compiled=True),
        "jaxonnxruntime": partial(_run, "from_onnx.in_jaxonnxruntime"),
    },
    "step": {
        OURS: partial(_run, "in_eshkol.train"),
        "jax": partial(_run, "in_jax.train"),
        "pytorch": partial(_run, "in_pytorch.train"),
        "torch.compile": partial(_run, "in_pytorch.train", compiled=True),
    },
}


def race(workload: Workload, contenders: dict[str, Contender], rounds: int) -> dict[str, Runner]:
    with ExitStack() as stack:
        runners = {}
        for name, contender in contenders.items():
            runners[name] = Runner.start(name, contender, workload)
            stack.callback(runners[name].stop)
        running = [each for each in runners.values() if not isinstance(each.first, str)]
        for number in range(rounds):
            for runner in running[:: (-1) ** number]:
                runner.take_turn(_TURN_SECONDS)
    return runners


def _medians(runner: Runner) -> np.ndarray:
    return np.array([*map(statistics.median, runner.turns)])


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def _agreement(ours: np.ndarray, theirs: np.ndarray) -> tuple[str, bool]:
    """A step is judged by its first loss, and by how far the loss then falls.

    Adam gives a gradient that is only rounding a whole step, so the fall is less exact.
    """
    gap = _gap(ours[0], theirs[0])
    if ours[0].size > 1:
        return f"{gap:.0e}", gap <= _OUTPUTS_WITHIN
    fall = _gap(ours - ours[0], theirs - theirs[0])
    return f"{gap:.0e}, fall {fall:.0e}", gap <= _OUTPUTS_WITHIN and fall <= _FALL_WITHIN


def row(runner: Runner, ours: Runner) -> tuple[str, bool]:
    """Return a contender's figures, and whether it gave what we gave."""
    if isinstance(runner.first, str):
        return f"cannot run it: {runner.first}", runner is not ours
    if isinstance(ours.first, str):
        return "", True
    gaps, agrees = _agreement(ours.first, runner.first)
    low, median, high = np.percentile(_medians(runner), [25, 50, 75])
    ratio = np.median(_medians(ours) / _medians(runner))
    figures = f"{median * 1e3:9.2f} {(high - low) / median:7.0%} {ratio:6.2f}"
    return f"{figures} {runner.peak / 1e6:8.0f}  {gaps}{'' if agrees else '  DISAGREES'}", agrees


def main() -> int:
    names = [*map(str, WORKLOADS)]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("workloads", nargs="*", help=f"among {', '.join(names)}")
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--peers", nargs="*", choices=CONTENDERS["forward"])
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, default=9)
    given = parser.parse_args()
    if unknown := set(given.workloads) - set(names):
        parser.error(f"there is no workload {', '.join(unknown)}")
    all_agree = True
    for workload in (x for x in WORKLOADS if str(x) in (given.workloads or names)):
        workload = replace(workload, folder=given.folder, device=given.device)
        in_new_process(workloads.build, workload)
        for task in [given.only] if given.only else CONTENDERS:
            chosen = CONTENDERS[task] if given.peers is None else [OURS, *given.peers]
            contenders = {name: x for name, x in CONTENDERS[task].items() if name in chosen}
            runners = race(workload, contenders, given.rounds)
            print(f"{f'{workload} {task}':26}       ms  spread  ratio  peak MB  gap")
            for name, runner in runners.items():
                figures, agrees = row(runner, runners[OURS])
                print(f"  {name:24}{figures}", flush=True)
                all_agree &= agrees
    return 0 if all_agree else 1


if __name__ == "__main__":
    raise SystemExit(main())
