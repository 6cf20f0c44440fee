"""When each kernel ran, by XLA's own profiler."""

from __future__ import annotations

import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from eshkol_lang.errors import EshkolError

DISPATCH = "PjitFunction"
"""JAX's passing of the arguments, which a timeline has beside the kernels."""

_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 0.5, 3, 50


class Interval(NamedTuple):
    kernel: str
    start: float
    end: float


class Timeline(NamedTuple):
    """`seconds` is the time of all the runs on the clock, which the profiler has no part in."""

    runs: int
    seconds: float
    intervals: list[Interval]


def timeline_of(run: Callable[[], Any]) -> Timeline:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        try:
            jax.profiler.start_trace(folder, profiler_options=options)
        except RuntimeError:
            raise EshkolError(
                "usage", "JAX's profiler is in use", hint="profile outside jax.profiler.trace"
            ) from None
        runs, start = 0, time.perf_counter()
        try:
            while runs < _FEWEST_RUNS or (
                runs < _MOST_RUNS and time.perf_counter() - start < _SECONDS
            ):
                jax.block_until_ready(run())
                runs += 1
            seconds = time.perf_counter() - start
        finally:
            jax.profiler.stop_trace()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
        return Timeline(runs, seconds, [*_intervals(data)])


def _intervals(data: Any) -> Iterator[Interval]:
    """On the CPU, a kernel that hands its work to other threads ends at an event of its own."""
    starts, ends = [], {}
    planes = [each for each in data.planes if each.name.startswith("/device:")] or data.planes
    for event in (x for plane in planes for line in plane.lines for x in line.events):
        facts = dict(event.stats)
        if event.name.startswith("end: "):
            ends[facts.get("_c")] = event.start_ns
        elif event.name.startswith(DISPATCH):
            starts.append((DISPATCH, "", event.start_ns, event.end_ns))
        elif "hlo_op" in facts:
            starts.append((facts["hlo_op"], facts.get("_p", ""), event.start_ns, event.end_ns))
    for kernel, link, start, end in starts:
        yield Interval(kernel, start / 1e9, max(end, ends.get(link, end)) / 1e9)


def seconds_by_kernel(intervals: Iterable[Interval], holders: Container[str]) -> dict[str, float]:
    """Kernels that run at once share that time. A loop or a branch gets what its body leaves."""
    turns = sorted(t for x in intervals for t in ((x.start, 1, x.kernel), (x.end, -1, x.kernel)))
    seconds: dict[str, float] = defaultdict(float)
    running, before = Counter[str](), 0.0
    for now, change, kernel in turns:
        sharing = [each for each in running if each not in holders] or [*running]
        for each in sharing:
            seconds[each] += (now - before) / len(sharing)
        running[kernel] += change
        if not running[kernel]:
            del running[kernel]
        before = now
    return seconds
