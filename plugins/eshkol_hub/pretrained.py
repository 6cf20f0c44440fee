"""`load_pretrained`: a model on the hub, in a dtype and on a device."""

from __future__ import annotations

import copy
from typing import Any

import jax

from eshkol_hub.addresses import SCHEME
from eshkol_hub.narrowing import float_type, narrowed
from eshkol_lang.errors import EshkolError
from eshkol_lang.library import devices
from eshkol_port._arguments import require
from eshkol_port.model.importing import import_model
from eshkol_port.model.model import Model


def load_pretrained(name: str, *, dtype: Any = None, device: str | None = None) -> Model:
    """Return the model `owner/name[@revision][/file]` on the hub. Its source has no authority.

    With the `dtype` "bf16" or "f16", its weights are stored in that and its products computed in
    it, while its inputs and outputs stay as they were. `device` holds the weights, and so computes.
    """
    require(isinstance(name, str), "the model's name", 'a string such as "owner/name"', name)
    wanted, place = None if dtype is None else float_type(dtype), _device(device)
    model = import_model(SCHEME + name.removeprefix(SCHEME))
    if wanted is not None:
        model = narrowed(model, wanted)
    if place is not None:
        model = copy.copy(model)
        with jax.enable_x64(True):
            model._weights = jax.device_put(model._weights, place)
    return model


def _device(name: str | None) -> Any:
    if name is None:
        return None
    require(isinstance(name, str), "the device", 'a name such as "cpu" or "cuda:0"', name)
    if (found := devices.named(name)) is None:
        message = f"there is no device {name} here"
        raise EshkolError("device", message, hint="leave it out, or install eshkol-port[cuda]")
    return found
