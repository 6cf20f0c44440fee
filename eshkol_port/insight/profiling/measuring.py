"""A function that runs Eshkol, measured as it is compiled, or else op by op."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.invocations import Invocation, watching
from eshkol_lang.tensors import failures
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import Call, Handler, wrapping
from eshkol_lang.tuning.compiling import Compiled
from eshkol_lang.tuning.copies import Copies
from eshkol_port.insight.profiling.costs import Cost, Ledger, Place, labels_in
from eshkol_port.insight.profiling.flops import flops_by_scope, with_every_result
from eshkol_port.insight.profiling.kernels import Kernel, Kernels
from eshkol_port.insight.profiling.timeline import DISPATCH, seconds_by_kernel, timeline_of
from eshkol_port.model.staged import holds_strings

_CACHE_SEES_LABELS = "jax_compilation_cache_include_metadata_in_key"
_TRANSFORMED = "only one example of a vmap, one turn of a scan, and no backward pass is counted"


class Measurement(NamedTuple):
    """`peak_bytes` is known only of compiled code."""

    ledger: Ledger
    seconds: float
    peak_bytes: int | None


class Traced:
    """`function(weights, inputs)`, with its FLOPs in `ledger`. Making one may stop the trace."""

    def __init__(
        self, root: Invocation, function: Callable[..., Any], weights: Mapping, inputs: Mapping
    ) -> None:
        def labelled(*arguments: Any) -> Any:
            with (
                places.tracing("compiled", staged=True),
                watching(root),
                wrapping(self.ledger.labelling),
            ):
                result = failures.collect(lambda: function(*arguments))
                _refuse_strings(result)
                return result

        self.ledger, self._arguments = Ledger(), (weights, inputs)
        _refuse_strings(self._arguments)
        self._closed = jax.make_jaxpr(labelled)(weights, inputs)
        for scope, count in flops_by_scope(self._closed, self.ledger.notes):
            self.ledger.charge(scope, Cost(flops=count))

    def drops_work(self) -> bool:
        """Return whether an op does arithmetic that no result needs, which XLA would leave out."""
        kept = {n for scope, _ in flops_by_scope(self._closed, {}) for n in labels_in(scope)}
        every = flops_by_scope(with_every_result(self._closed), {})
        return any(count and not kept.issuperset(labels_in(scope)) for scope, count in every)

    def _replayed(self, weights: Any, inputs: Any, constants: list[Any]) -> Any:
        """What the function refers to is an argument, or XLA would compute with it beforehand."""
        leaves = jax.tree.leaves((weights, inputs))
        return jax.core.eval_jaxpr(self._closed.jaxpr, constants, *leaves)

    def measured(self) -> Measurement:
        compiled, copies = Compiled(self._replayed), Copies()
        arguments = jax.device_put((*self._arguments, list(self._closed.consts)))
        with _caching_by_labels():
            executable = compiled.executable(*arguments, copies=copies)
            jax.block_until_ready(compiled(*arguments, copies=copies))
        runs, seconds, intervals = timeline_of(lambda: compiled(*arguments, copies=copies))
        program = Kernels(executable.as_text() or "")
        launches = Counter(each.kernel for each in intervals)
        kernels = {name: program[name] for name in launches if name in program}
        kernels[DISPATCH] = Kernel("", 0, 0, holds_others=True)
        intervals = [each for each in intervals if each.kernel in kernels]
        holders = {name for name, kernel in kernels.items() if kernel.holds_others}
        for name, spent in seconds_by_kernel(intervals, holders).items():
            origins, read, written, _ = kernels[name]
            cost = Cost(spent, 0, read * launches[name], written * launches[name])
            self.ledger.charge(origins, cost * (1 / runs))
        use = executable.memory_analysis()
        peak = use and (
            use.argument_size_in_bytes + use.temp_size_in_bytes + use.output_size_in_bytes
        )
        return Measurement(self.ledger, seconds / runs, peak)


def _refuse_strings(tree: Any) -> None:
    if holds_strings(tree):
        raise places.TraceStopped("untraceable", "strings are no part of compiled code")


@contextmanager
def _caching_by_labels() -> Iterator[None]:
    """The cache would otherwise give the same code as it was compiled without them."""
    before = getattr(jax.config, _CACHE_SEES_LABELS)
    jax.config.update(_CACHE_SEES_LABELS, True)
    try:
        yield
    finally:
        jax.config.update(_CACHE_SEES_LABELS, before)


class Stopwatch:
    """Times each op as it is interpreted. What it does besides is taken off the clock."""

    def __init__(self) -> None:
        self.ledger, self._off_the_clock = Ledger(), 0.0

    @contextmanager
    def running(self, root: Invocation) -> Iterator[None]:
        start = time.perf_counter()
        with watching(root), wrapping(self._timed):
            yield
        self._seconds = time.perf_counter() - start - self._off_the_clock

    def measured(self) -> Measurement:
        return Measurement(self.ledger, self._seconds, None)

    def _timed(self, handler: Handler, call: Call) -> Any:
        entered, place = time.perf_counter(), Place.current()
        operands = [x for _, x in call.tensors()]
        is_repeatable = not (call.op.is_foreign or call.op.is_random)
        if is_repeatable:
            jax.block_until_ready(handler(call))  # The first call compiles.
        if not all(map(is_constant, operands)):
            self.ledger.notes[_TRANSFORMED] = None
        start = time.perf_counter()
        result = jax.block_until_ready(handler(call))
        seconds = time.perf_counter() - start
        flops = self._flops(handler, call, operands) if is_repeatable else 0
        made = [x for x in jax.tree.leaves(result) if hasattr(x, "dtype")]
        most = max(flops, sum(x.size for x in made))  # A gather reads only what it takes.
        read = sum(min(x.size, most) * x.dtype.itemsize for x in operands)
        self.ledger.costs[place] += Cost(
            seconds, flops, read, sum(x.size * x.dtype.itemsize for x in made)
        )
        self._off_the_clock += time.perf_counter() - entered - seconds
        return result

    def _flops(self, handler: Handler, call: Call, operands: list[Any]) -> float:
        def run(arrays: list[Any]) -> Any:
            with places.tracing("counted", staged=True):
                return failures.collect(lambda: handler(call.with_tensors(arrays)))[0]

        with suppress(EshkolError, TypeError):  # It works on strings, or its shape is data.
            closed = jax.make_jaxpr(run)(operands)
            return sum(count for _, count in flops_by_scope(closed, self.ledger.notes))
        return 0
