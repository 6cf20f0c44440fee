"""Where code that is traced now will most likely run. A wrong guess only costs time."""

from __future__ import annotations

from typing import Any

import jax


def default_device() -> Any:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def platform() -> str:
    """Return "cpu", "gpu" or "tpu"."""
    return default_device().platform
