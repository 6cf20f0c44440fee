"""Differential equations and continuous normalising flows, on Diffrax."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module("eshkol/ode", "eshkol_ode.language:module")
