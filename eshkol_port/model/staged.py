"""A Python function that runs Eshkol, compiled to XLA if it can be and interpreted if not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.transforms import modes


class Staged:
    """`stopped` is why the function is interpreted, once that has been found out."""

    def __init__(self, function: Callable[..., Any], donate: Sequence[int] = ()) -> None:
        self.function = function
        self.stopped: places.TraceStopped | None = None
        # The first argument is there for the cache key: widening and differentiating change the trace.
        self._compiled = jax.jit(
            lambda _, *arguments: self._traced(*arguments),
            static_argnums=0,
            donate_argnums=[position + 1 for position in donate],
        )

    def _traced(self, *arguments: Any) -> tuple[Any, failures.Failure | None]:
        with places.tracing("compiled", staged=True):
            return failures.collect(lambda: self.function(*arguments))

    def __call__(self, *arguments: Any) -> Any:
        result, failure = self.unchecked(*arguments)
        failures.report(failure)
        return result

    def unchecked(self, *arguments: Any) -> tuple[Any, failures.Failure | None]:
        """Return the result, and the failure that compiled code could not raise."""
        if self.stopped is None:
            try:
                return self._compiled((dtypes.in_effect(dtypes.F32), modes.current()), *arguments)
            except places.TraceStopped as stop:
                self.stopped = stop
        tracers = (a for a in jax.tree.leaves(arguments) if isinstance(a, jax.core.Tracer))
        if any(concrete(tracer) is None for tracer in tracers):
            return self._traced(*arguments)  # The caller is compiling, so this may stop again.
        return failures.collect(lambda: self.function(*arguments))
