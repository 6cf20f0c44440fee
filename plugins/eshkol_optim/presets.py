"""The optimizers of `train`. The default rates suit a model that is already trained."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import optax

from eshkol_optim import rules
from eshkol_optim.schedules import schedule
from eshkol_port.plugin import OptimizerSettings


def _preset(rule: Callable[..., Any], rate: float, momentum: str, **defaults: Any) -> Any:
    def make(settings: OptimizerSettings) -> optax.GradientTransformation:
        given = {momentum: settings.momentum, "weight_decay": settings.weight_decay}
        options = defaults | {name: value for name, value in given.items() if value is not None}
        rates = schedule(
            settings.schedule, settings.learning_rate or rate, settings.steps, settings.warmup
        )
        optimizer = rule(rates, settings.manifolds, **options)
        if settings.clip_norm is None:
            return optimizer
        return optax.chain(
            rules.clip_by_global_norm(settings.clip_norm, settings.manifolds), optimizer
        )

    return make


sgd = _preset(rules.sgd, 1e-3, "momentum")
adam = _preset(rules.adam, 1e-4, "b1")
adamw = _preset(rules.adam, 1e-4, "b1", weight_decay=0.01)
faithful_adam = _preset(rules.adam, 1e-4, "b1", faithful=True)
