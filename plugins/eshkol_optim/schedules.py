"""Learning rates that change with the step."""

from __future__ import annotations

from collections.abc import Callable

import optax

from eshkol_lang.errors import EshkolError, listing

_DECAYS: dict[str, Callable[[float, int], optax.Schedule]] = {
    "constant": lambda peak, steps: optax.constant_schedule(peak),
    "linear": lambda peak, steps: optax.linear_schedule(peak, 0, steps),
    "cosine": optax.cosine_decay_schedule,
}


def schedule(name: str, peak: float, steps: int, warmup: int = 0) -> optax.Schedule:
    """Return a rate that rises to `peak` in `warmup` steps, then stays, or is 0 at `steps`."""
    if name not in _DECAYS:
        raise EshkolError(
            "usage", f"there is no schedule {name}", hint=f"choose from {listing(_DECAYS)}"
        )
    if not 0 <= warmup < steps:
        raise EshkolError("usage", f"a warm-up of {warmup} steps does not fit in {steps}")
    rising = optax.linear_schedule(peak / (warmup + 1), peak, warmup)
    return optax.join_schedules([rising, _DECAYS[name](peak, steps - warmup)], [warmup])
