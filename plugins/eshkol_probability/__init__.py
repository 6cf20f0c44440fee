"""Distributions from NumPyro, and inference by BlackJAX."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module("eshkol/probability", "eshkol_probability.language:module")
