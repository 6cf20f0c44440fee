"""A quicker start and exit for the commands that need JAX."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from typing import Any


def needing_jax(command: Callable[..., None]) -> Callable[..., None]:
    """Keep the collector off the libraries, where it finds nothing in a quarter of a short run.

    They are loaded before any of the user's data, which must stay collectable.
    """

    @wraps(command)
    def started(**options: Any) -> None:
        if "jax" not in sys.modules:
            gc.disable()
            try:
                import_module("eshkol_lang.interpreter")
            finally:
                gc.freeze()
                gc.enable()
        command(**options)

    return started
