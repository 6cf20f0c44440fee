"""The module `eshkol/ode`."""

from __future__ import annotations

from importlib import resources
from typing import Any

from jax import Array

from eshkol_port.plugin import BuiltinModule, Callback, needing, procedure


@procedure("%ode-solve")
def _integrate(dynamics: Callback, start: Any, times: Array, settings: Any) -> Any:
    with needing("eshkol-port[ode]"):
        from eshkol_ode import solving

    return solving.integrate(dynamics, start, times, solving.Settings.of(settings, start))


module = BuiltinModule(procedures=[_integrate], file=resources.files(__package__) / "ode.esk")
