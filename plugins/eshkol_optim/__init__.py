"""Optimizers with optax's interface, for weights in flat space and on manifolds."""

from typing import TYPE_CHECKING

from eshkol_port._lazy import lazy_attributes
from eshkol_port.plugin import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_optim.rules import adam, clip_by_global_norm, sgd
    from eshkol_optim.schedules import schedule

__all__ = ["adam", "clip_by_global_norm", "schedule", "sgd"]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_optim.rules": ["adam", "clip_by_global_norm", "sgd"],
        "eshkol_optim.schedules": ["schedule"],
    },
)


@hookimpl
def register(registry: Registry) -> None:
    for name, rule in {
        "adam": "adam",
        "adamw": "adamw",
        "riemannian-adam": "adam",
        "riemannian-adam-faithful": "faithful_adam",
        "riemannian-sgd": "sgd",
        "sgd": "sgd",
    }.items():
        registry.optimizer(name, f"eshkol_optim.presets:{rule}")
    registry.module(
        "eshkol/optim",
        "eshkol_optim.language:module",
        prelude=[
            "make-riemannian-adam",
            "make-riemannian-sgd",
            "optimizer-step",
            "riemannian-adam-step",
        ],
    )
