"""The module `eshkol/probability`."""

from __future__ import annotations

from importlib import import_module, resources
from types import ModuleType
from typing import Any

from jax import Array

from eshkol_port.plugin import BuiltinModule, Callback, needing, procedure


def _part(name: str) -> ModuleType:
    with needing("eshkol-port[probability]"):
        return import_module(f"eshkol_probability.{name}")


@procedure("%distribution")
def _checked(family: str, parameters: list) -> Any:
    return _part("families").checked(family, parameters)


@procedure("%draw")
def _draw(family: str, key: Array, shape: list, parameters: list) -> Any:
    return _part("families").draw(family, key, shape, parameters)


@procedure("%mean")
def _mean(family: str, shape: list, parameters: list) -> Any:
    return _part("families").mean(family, shape, parameters)


@procedure("%log-density")
def _log_density(family: str, x: Array, parameters: list) -> Any:
    return _part("families").log_density(family, x, parameters)


@procedure("%constrained")
def _constrained(support: str, free: Array, parameters: list) -> Any:
    return _part("families").constrained(support, free, parameters)


@procedure("%hamiltonian")
def _hamiltonian(log_density: Callback, like: list, key: Array, settings: Any) -> Any:
    return _part("inference").hamiltonian(log_density, like, key, settings)


@procedure("%variational")
def _variational(log_density: Callback, like: list, key: Array, settings: Any) -> Any:
    return _part("inference").variational(log_density, like, key, settings)


@procedure("r-hat")
def _r_hat(draws: Array) -> Any:
    """The rank-normalised split R-hat of each element of `draws`, which is `[chains draws …]`."""
    return _part("diagnostics").r_hat(draws)


@procedure("effective-sample-size")
def _effective_sample_size(draws: Array) -> Any:
    """How many independent draws would give as good a mean as `draws`, `[chains draws …]`, do."""
    return _part("diagnostics").effective_sample_size(draws)


@procedure("%summary", on_tensors=False)
def _summary(draws: Any, chains: int) -> str:
    return _part("diagnostics").summary(draws, chains)


@procedure("%arity", on_tensors=False)
def _arity(model: Callback) -> Any:
    return False if model.arity is None else model.arity


module = BuiltinModule(
    procedures=[
        *(_checked, _draw, _mean, _log_density, _constrained),
        *(_hamiltonian, _variational, _r_hat, _effective_sample_size, _summary, _arity),
    ],
    file=resources.files(__package__) / "probability.esk",
    includes=["eshkol/sampling"],
)
