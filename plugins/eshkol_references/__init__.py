"""References for `verify`: PyTorch, JAX and Flax, and recorded arrays."""

from typing import Any

from eshkol_port.plugin import Registry, hookimpl


def is_pytorch(thing: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "torch" for kind in type(thing).__mro__)


def is_function(thing: Any) -> bool:
    function = thing[0] if isinstance(thing, tuple) and len(thing) == 2 else thing
    return callable(function) and not is_pytorch(function)


@hookimpl
def register(registry: Registry) -> None:
    registry.reference(
        "pytorch", "eshkol_references.pytorch:PyTorch", suffixes=[".pt2"], accepts=is_pytorch
    )
    registry.reference("jax", "eshkol_references.jax_function:JaxFunction", accepts=is_function)
    registry.reference("recorded", "eshkol_references.recorded:Recorded", suffixes=[".npz"])
