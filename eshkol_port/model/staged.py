"""A Python function that runs Eshkol, compiled to XLA if it can be and interpreted if not."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.transforms import modes, precision
from eshkol_lang.tuning.compiling import Compiled
from eshkol_lang.tuning.copies import Copies


def holds_strings(tree: Any) -> bool:
    return any(getattr(leaf, "dtype", None) == dtypes.STRING for leaf in jax.tree.leaves(tree))


class Staged:
    """`stopped` is why the function is interpreted, once that has been found out."""

    def __init__(self, function: Callable[..., Any], donate: Sequence[int] = ()) -> None:
        self.function, self._donated = function, donate
        self._verdicts: dict[frozenset[modes.Mode], places.TraceStopped] = {}
        self._versions: dict[Hashable, Compiled] = {}

    @property
    def stopped(self) -> places.TraceStopped | None:
        return self._verdicts.get(modes.current())

    def _version(self) -> Compiled:
        """Precision and differentiating change the trace, which JAX's cache does not know."""
        key = dtypes.in_effect(dtypes.F32), precision.in_force(), modes.current()
        if key not in self._versions:
            self._versions[key] = Compiled(lambda *given: self.traced(*given), self._donated)
        return self._versions[key]

    def traced(self, *arguments: Any) -> tuple[Any, failures.Failure | None]:
        with places.tracing("compiled", staged=True):
            result = failures.collect(lambda: self.function(*arguments))
            if holds_strings(result):
                raise places.stop("a string is a result of")
            return result

    def __call__(self, *arguments: Any, copies: Copies | None = None) -> Any:
        """The arguments are no tracers. `copies` is as `Compiled` takes it."""
        result, failure = self._compiled(arguments, copies) or self._interpreted(arguments)
        try:
            failures.report(failure)
        except EshkolError:
            if self._donated:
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
            if outcome := self._compiled(arguments, None):
                return outcome
            # If the caller is compiling, this may stop again.
            return self._interpreted(arguments) if has_values else self.traced(*arguments)

    def _compiled(self, arguments: Sequence[Any], copies: Copies | None) -> Any:
        """Return None if the call must be interpreted."""
        try:
            return None if self.stopped else self._version()(*arguments, copies=copies)
        except places.TraceStopped as stop:
            self._verdicts[modes.current()] = stop
        except TypeError:  # Looking for strings first would slow every call.
            if not holds_strings(arguments):
                raise
        return None

    def _interpreted(self, arguments: Sequence[Any]) -> tuple[Any, failures.Failure | None]:
        return failures.collect(lambda: self.function(*arguments))
