"""The effect `Device`: where tensor ops run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax

from eshkol_lang import places
from eshkol_lang.data import List, Tensor, make_list
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Effect, Operation
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.tensors.abstract import concrete

library = Library()

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


def _available() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for platform in _PLATFORMS:
        with suppress(RuntimeError):
            found |= {f"{platform}:{n}": each for n, each in enumerate(jax.devices(platform))}
    return found


def _name_of(device: Any) -> str:
    return next((name for name, each in _available().items() if each == device), str(device))


@library.define("devices")
def _devices() -> Any:
    """The names of the devices that there are, such as "cpu:0" and "cuda:0"."""
    return make_list([*_available()])


@library.define("%device")
def _device(name: str) -> Any:
    """A check may be run on another machine than the program."""
    available = _available()
    if (full := name if ":" in name else f"{name}:0") not in available and not places.is_checking():
        hint = f"the devices here: {listing(available)}"
        raise EshkolError("device", f"there is no device {name}", hint=hint)
    return available.get(full)


@library.define("device-of")
def _device_of(x: Tensor) -> str:
    """The name of the device that holds `x`."""
    if concrete(x.array) is None:
        raise places.stop("the device of a tensor is asked in")
    held = getattr(x.array, "devices", None) if not isinstance(x.array, jax.core.Tracer) else None
    return _name_of(next(iter(held())) if held else jax.devices()[0])


CURRENT_DEVICE = Operation(
    "current-device",
    "Device",
    [],
    Primitive("current-device", lambda: _name_of(jax.devices()[0])),
    doc="The name of the device on which ops run here.",
)
library |= {"current-device": CURRENT_DEVICE, "Device": Effect("Device", [CURRENT_DEVICE])}


def _is_on(array: Any, device: Any) -> bool:
    """Putting it there again would give a second array on one buffer, which could be donated."""
    return not isinstance(array, jax.core.Tracer) and array.devices() == {device}


@library.define("%on-device")
def _on_device(device: Any, op: Procedure, operands: List) -> Any:
    """Compiled code is placed as a whole."""

    def moved(x: Any) -> Any:
        array = x.array if type(x) is Tensor else None
        is_movable = isinstance(array, jax.Array) and not (
            places.is_staging() or _is_on(array, device)
        )
        return Tensor(jax.device_put(array, device)) if is_movable else x

    with jax.default_device(device):
        return machine.call(op, *map(moved, operands))


@contextmanager
def placed(arrays: list[Any]) -> Iterator[list[Any]]:
    """Yield the arguments of a compiled call, on the device that a handler has chosen."""
    if not any(CURRENT_DEVICE in entry.handler.clauses for entry in stack.visible()):
        yield arrays
        return
    device = library["%device"].function(machine.call(CURRENT_DEVICE))
    with jax.default_device(device):
        yield jax.device_put(arrays, device)
