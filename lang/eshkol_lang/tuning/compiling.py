"""`jax.jit`, tuned where it is called from outside any transformation.

Inside one it is JAX's own: the code may yet be differentiated, and XLA takes no options there.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, cached_property
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from eshkol_lang.tuning import allocator
from eshkol_lang.tuning.copies import Copies, CopiesWanted, Copy, Shelf
from eshkol_lang.tuning.layouts import Laid
from eshkol_lang.tuning.platforms import platform
from eshkol_lang.tuning.replay import replay
from eshkol_lang.tuning.steps import steps_of

_CPU_OPTIONS = {
    # The default takes convolutions too, which Eigen does up to three times as fast.
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_REDUCE,LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
    ),
    "xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED",
}
_PRODUCTS = {"dot_general", "conv_general_dilated"}
_COMPILED, _LONG_SECONDS = "/jax/core/compile/backend_compile_duration", 0.1

with jax.core.eval_context():
    _OUTSIDE = get_opaque_trace_state()


class Compiled:
    """A donated argument may be there only to lend its memory to a result."""

    def __init__(self, function: Callable[..., Any], donate: Sequence[int] = ()) -> None:
        self.plain = jax.jit(function, donate_argnums=donate)
        self._donated = [position + 1 for position in donate]
        self._wanted: dict[Hashable, set[Copy]] = defaultdict(set)

    def __call__(self, *arguments: Any, copies: Copies | None = None) -> Any:
        """With `copies`, the first argument is a dict of weights, which other calls share.

        Copies of them in faster layouts are then kept there.
        """
        if get_opaque_trace_state() != _OUTSIDE:
            return self.plain(*arguments)
        if copies is None:
            return self._tuned(None, *arguments)
        return self._with_copies(self._tuned, arguments, copies)

    def executable(self, *arguments: Any, copies: Copies) -> jax.stages.Compiled:
        """Return the code that such a call runs."""
        return self._with_copies(self._tuned.lower, arguments, copies).compile()

    def _with_copies(self, act: Any, arguments: Sequence[Any], copies: Copies) -> Any:
        wanted = self._wanted[tuple(x.shape for x in jax.tree.leaves(arguments[1:]))]
        while True:
            copies |= {x: x.made_of(arguments[0]) for x in wanted - copies.keys()}
            try:
                return act({x: copies[x] for x in wanted & copies.keys()}, *arguments)
            except CopiesWanted as wish:
                wanted |= wish.copies

    @cached_property
    def _tuned(self) -> Any:
        return jax.jit(
            self._arranged,
            donate_argnums=self._donated,
            keep_unused=bool(self._donated),
            compiler_options=_cpu_options() if platform() == "cpu" else None,
        )

    def _arranged(self, copies: Copies | None, *arguments: Any) -> Any:
        if platform() != "cpu":
            # A GPU would otherwise round factors of float32 to 10 bits.
            chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
            with jax.default_matmul_precision(chosen or "highest"):
                return self.plain(*arguments)
        closed, types = jax.make_jaxpr(self.plain, return_shape=True)(*arguments)
        shelf = Shelf({} if copies is None else arguments[0], copies or {})
        steady = {id(weight): shelf.taken(path) for path, weight in shelf.weights.items()}
        given = [steady.get(id(x)) or Laid.of(x) for x in jax.tree.leaves(arguments)]
        steps, results = steps_of(closed, given)
        if _PRODUCTS.isdisjoint(step.name for step in steps):
            return self.plain(*arguments)
        made = replay(steps, results)
        if shelf.wanted:
            raise CopiesWanted(shelf.wanted)
        return jax.tree.unflatten(jax.tree.structure(types), made)


@cache
def _cpu_options() -> dict[str, str]:
    """Return those that the user has not set, if this XLA knows them."""
    chosen = {n: x for n, x in _CPU_OPTIONS.items() if n not in os.environ.get("XLA_FLAGS", "")}
    try:
        jax.jit(lambda: (), compiler_options=chosen).lower().compile()
    except jax.errors.JaxRuntimeError:
        return {}
    return chosen


def _after_event(event: str, duration_secs: float, **_: str | int) -> None:
    if event == _COMPILED and duration_secs > _LONG_SECONDS:
        allocator.release_freed_memory()


jax.monitoring.register_event_duration_secs_listener(_after_event)
