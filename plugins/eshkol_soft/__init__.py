"""Sorting and dictionaries that have gradients."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module("eshkol/soft", "eshkol_soft.language:module")
