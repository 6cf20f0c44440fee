"""How far draws can be trusted, by BlackJAX."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from blackjax import diagnostics
from jax import Array

from eshkol_port.plugin import EshkolError

_ROWS_OF_A_TENSOR = 10


def _of_each_element(measure: Callable[[Array], Array]) -> Callable[[Array], Array]:
    compiled = jax.jit(jax.vmap(measure, 2))

    def measured(draws: Array) -> Array:
        if draws.ndim < 2 or draws.shape[1] < 4:
            message = f"this needs [chains draws …], with 4 draws or more, got {list(draws.shape)}"
            raise EshkolError("shape-mismatch", message)
        return compiled(draws.astype(float).reshape(*draws.shape[:2], -1)).reshape(draws.shape[2:])

    return measured


r_hat = _of_each_element(diagnostics.rhat)
effective_sample_size = _of_each_element(diagnostics.effective_sample_size)


def summary(draws: Any, chains: int) -> str:
    rows = [["", "mean", "sd", "5%", "95%", "error", "ESS", "R-hat"]]
    for name, x in _named(draws, ""):
        by_chain = x.reshape(chains, len(x) // chains, -1)[..., :_ROWS_OF_A_TENSOR]
        shown = np.asarray(by_chain, float).reshape(len(x), -1)
        sizes, spreads = np.asarray(effective_sample_size(by_chain)), shown.std(0, ddof=1)
        figures = shown.mean(0), spreads, *np.percentile(shown, [5, 95], 0), spreads / sizes**0.5
        places = (f"[{' '.join(map(str, at))}]" if at else "" for at in np.ndindex(x.shape[1:]))
        for place, *numbers, size, ratio in zip(
            places, *figures, sizes, r_hat(by_chain), strict=False
        ):
            cells = *(f"{number:.4g}" for number in numbers), f"{size:.0f}", f"{ratio:.3f}"
            rows.append([name + place, *cells])
        if (hidden := x[0].size - _ROWS_OF_A_TENSOR) > 0:
            rows.append([f"and {hidden:,} more", *[""] * 7])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows)
    return "\n".join("  ".join(cells).rstrip() for cells in lines)


def _named(tree: Any, path: str) -> Iterator[tuple[str, Array]]:
    if isinstance(tree, Array):
        yield path or "value", tree
    elif isinstance(tree, dict | list | tuple):
        for key, part in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _named(part, f"{path}.{key}" if path else str(key))
