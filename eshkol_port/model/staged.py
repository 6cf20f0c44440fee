"""A Python function that runs Eshkol, compiled to XLA if it can be and interpreted if not."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.transforms import modes, precision


def _holds_strings(tree: Any) -> bool:
    return any(getattr(leaf, "dtype", None) == dtypes.STRING for leaf in jax.tree.leaves(tree))


class Staged:
    """`stopped` is why the function is interpreted, once that has been found out."""

    def __init__(self, function: Callable[..., Any], donate: Sequence[int] = ()) -> None:
        self.function, self._donates = function, bool(donate)
        self._verdicts: dict[frozenset[modes.Mode], places.TraceStopped] = {}
        # The first argument is for the cache key: precision and differentiating change the trace.
        self._compiled = jax.jit(
            lambda _, *arguments: self._traced(*arguments),
            static_argnums=0,
            donate_argnums=[position + 1 for position in donate],
        )

    @property
    def stopped(self) -> places.TraceStopped | None:
        return self._verdicts.get(modes.current())

    def _traced(self, *arguments: Any) -> tuple[Any, failures.Failure | None]:
        with places.tracing("compiled", staged=True):
            result = failures.collect(lambda: self.function(*arguments))
            if _holds_strings(result):
                raise places.stop("a string is a result of")
            return result

    def __call__(self, *arguments: Any) -> Any:
        result, failure = self.unchecked(*arguments)
        try:
            failures.report(failure)
        except EshkolError:
            if self._donates:
                raise
            return self.function(*arguments)  # The source may handle the error.
        return result

    def unchecked(self, *arguments: Any) -> tuple[Any, failures.Failure | None]:
        """Return the result, and the failure that compiled code could not raise."""
        tracers = [a for a in jax.tree.leaves(arguments) if isinstance(a, jax.core.Tracer)]
        has_values = all(concrete(tracer) is not None for tracer in tracers)
        # Only a differentiation has tracers with values.
        mode: modes.Mode = "reverse" if has_values else "unknown"
        with modes.differentiating(mode) if tracers else nullcontext():
            if self.stopped is None and not _holds_strings(arguments):
                try:
                    key = dtypes.in_effect(dtypes.F32), precision.in_force(), modes.current()
                    return self._compiled(key, *arguments)
                except places.TraceStopped as stop:
                    self._verdicts[modes.current()] = stop
            if not has_values:
                return self._traced(*arguments)  # The caller is compiling, so this may stop again.
            return failures.collect(lambda: self.function(*arguments))
