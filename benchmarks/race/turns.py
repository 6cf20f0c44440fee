"""Contenders, each in a process of its own, that take turns at the same cores.

A process of its own gives each its own peak memory and allocator. It is stopped between its turns,
so that no idle thread of one spins while another is timed.
"""

from __future__ import annotations

import multiprocessing
import os
import re
import signal
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from race.workloads import COMPARED_CALLS, Report, Workload

Contender = Callable[[Workload, Report], None]

_KEPT_NUMBERS = 100_000


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_memory(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", status)[0])


class _Timer:
    """The `Report` of a contender. It waits for the next turn when this one is over."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._first, self._times = connection, list[np.ndarray](), list[float]()
        self._start = self._end = 0.0

    def __call__(self, result: Any) -> None:
        now = time.perf_counter()
        if len(self._first) < COMPARED_CALLS:
            flat = np.ravel(result)
            self._first.append(flat[:: 1 + flat.size // _KEPT_NUMBERS].copy())
            if len(self._first) == COMPARED_CALLS:
                self._hand_over(np.stack(self._first))
        else:
            self._times.append(now - self._start)
            if now > self._end:
                self._hand_over(self._times)
        self._start = time.perf_counter()

    def _hand_over(self, message: Any) -> None:
        self._connection.send(message)
        seconds, self._times = self._connection.recv(), []
        self._end = time.perf_counter() + seconds


def _work(contender: Contender, workload: Workload, connection: Connection) -> None:
    try:
        contender(workload, _Timer(connection))
    except Exception as error:  # A peer that cannot run a model is a result.
        traceback.print_exc()
        connection.send(f"{type(error).__name__}: {error}".splitlines()[0][:120])


@dataclass
class Runner:
    """`first` holds what the first calls gave, and `turns` the seconds of each call by turn."""

    process: Any
    connection: Connection
    first: np.ndarray | str
    turns: list[list[float]] = field(default_factory=list)
    peak: int = 0

    @staticmethod
    def start(name: str, contender: Contender, workload: Workload) -> Runner:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(name=name, target=_work, args=(contender, workload, theirs))
        process.start()
        theirs.close()
        runner = Runner(process, ours, ours.recv())
        os.kill(process.pid or 0, signal.SIGSTOP)
        return runner

    def take_turn(self, seconds: float) -> None:
        os.kill(self.process.pid, signal.SIGCONT)
        try:
            self.connection.send(seconds)
            times = self.connection.recv()
        except (EOFError, OSError):
            self.process.join()
            times = f"its process ended with the status {self.process.exitcode}"
        if isinstance(times, str):
            raise RuntimeError(f"{self.process.name} failed after its first calls: {times}")
        self.turns.append(times)
        os.kill(self.process.pid, signal.SIGSTOP)
        self.peak = peak_memory(self.process.pid)

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
