"""The effect `Device`: where tensor ops run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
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
from eshkol_lang.tuning.platforms import default_device, platform

library = Library()

_PLATFORMS = "cpu", "cuda", "rocm", "tpu"


@cache
def _available() -> dict[str, Any]:
    found: dict[str, Any] = {}
    for kind in _PLATFORMS:
        with suppress(RuntimeError):
            found |= {f"{kind}:{n}": each for n, each in enumerate(jax.devices(kind))}
    return found


def _name_of(device: Any) -> str:
    return next((name for name, each in _available().items() if each == device), str(device))


def default_names() -> list[str]:
    return [name for name, each in _available().items() if each.platform == platform()]


def beyond_check() -> EshkolError:
    """A check may be run on another machine than the program."""
    return EshkolError("unsupported", "what depends on which devices there are")


@library.define("available-devices")
def _available_devices(kind: str | None = None) -> Any:
    """The names of the accelerators, or else of the CPUs; or of one `kind`, such as "cpu"."""
    if kind is not None and kind not in (*_PLATFORMS, "gpu"):
        hint = f"the kinds: {listing((*_PLATFORMS, 'gpu'))}"
        raise EshkolError("device", f"there is no kind of device {kind}", hint=hint)
    if places.is_checking():
        raise beyond_check()
    if kind is None:
        return make_list(default_names())
    return make_list([name for name in _available() if name.startswith(_platform(kind))])


def _platform(kind: str) -> str:
    return kind if kind != "gpu" else "rocm" if "rocm:0" in _available() else "cuda"


def full_name(name: str) -> str:
    """Return "cuda:0" for "cuda" or "gpu:0". Only a check lets an unknown name pass."""
    kind, colon, number = name.partition(":")
    full = f"{_platform(kind)}:{number if colon else 0}"
    if full not in _available() and not places.is_checking():
        hint = f"the devices here: {listing(_available())}"
        if full.startswith("cuda") and "cuda:0" not in _available():
            hint += "; a GPU needs its driver, and eshkol-port's extra cuda"
        raise EshkolError("device", f"there is no device {name}", hint=hint)
    return full


@library.define("%device")
def named(name: str) -> Any:
    return _available().get(full_name(name))


def value_of(array: Any) -> jax.Array | None:
    """Return the array on its devices, also while it is differentiated, or else None."""
    value = array.to_concrete_value() if isinstance(array, jax.core.Tracer) else array
    return value if isinstance(value, jax.Array) else None


@library.define("device-of")
def _device_of(x: Tensor) -> Any:
    """The name of the device that holds `x`, or a list of them if several do."""
    if concrete(x.array) is None:
        raise places.stop("the device of a tensor is asked in")
    held = [default_device()] if (value := value_of(x.array)) is None else value.devices()
    names = [_name_of(each) for each in sorted(held, key=lambda each: each.id)]
    return names[0] if len(names) == 1 else make_list(names)


CURRENT_DEVICE = Operation(
    "current-device",
    "Device",
    [],
    Primitive("current-device", lambda: _name_of(default_device())),
    doc="The name of the device on which ops run here.",
)
library |= {"current-device": CURRENT_DEVICE, "Device": Effect("Device", [CURRENT_DEVICE])}


@library.define("%home-device")
def _home_device() -> Any:
    """Return the current device, without adding `Device` to the caller's row."""
    return default_names()[0] if places.is_checking() else machine.call(CURRENT_DEVICE)


def moved(array: Any, device: Any) -> Any:
    """Putting it there again would give a second array on one buffer, which could be donated."""
    is_plain = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    return array if is_plain and array.devices() == {device} else jax.device_put(array, device)


@library.define("%on-device")
def _on_device(device: Any, op: Procedure, operands: List) -> Any:
    """Compiled code is placed as a whole."""

    def there(x: Any) -> Any:
        is_movable = type(x) is Tensor and isinstance(x.array, jax.Array)
        array = moved(x.array, device) if is_movable and not places.is_staging() else None
        return x if array is None or array is x.array else Tensor(array)

    with jax.default_device(device):
        return machine.call(op, *map(there, operands))


@contextmanager
def placed(arrays: list[Any]) -> Iterator[list[Any]]:
    """Yield the arguments of a compiled call, on the device that a handler has chosen."""
    if not any(CURRENT_DEVICE in entry.handler.clauses for entry in stack.visible()):
        yield arrays
        return
    device = named(machine.call(CURRENT_DEVICE))
    with jax.default_device(device):
        yield jax.device_put(arrays, device)
