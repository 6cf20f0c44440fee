"""Formulas as data: calculus by SymPy, embeddings, and search."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module("eshkol/symbolic", "eshkol_symbolic.language:module")
