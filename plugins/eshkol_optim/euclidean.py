"""Optimizers for weights in flat space. The default rates suit a model that is already trained."""

import optax

from eshkol_port.plugin import OptimizerSettings


def sgd(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Gradient descent without momentum."""
    return optax.sgd(settings.learning_rate or 1e-3)


def adam(settings: OptimizerSettings) -> optax.GradientTransformation:
    """Adam with the paper's constants: decay rates of 0.9 and 0.999, and an epsilon of 1e-8."""
    return optax.adam(settings.learning_rate or 1e-4)
