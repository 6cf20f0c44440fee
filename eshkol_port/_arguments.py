"""Checks of what a Python caller passes, which the command line's parser would have made."""

from __future__ import annotations

import math
import os
import reprlib
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError


def require(holds: object, name: str, wanted: str, value: Any, hint: str | None = None) -> None:
    if not holds:
        raise EshkolError("usage", f"{name} must be {wanted}, got {reprlib.repr(value)}", hint=hint)


def whole_number(name: str, value: Any, least: int | None = None) -> int:
    require(isinstance(value, Integral), name, "an integer", value)
    require(least is None or value >= least, name, f"{least} or more", value)
    return int(value)


def finite_number(name: str, value: Any) -> float:
    require(isinstance(value, Real) and math.isfinite(value), name, "a finite number", value)
    return float(value)


def texts(name: str, value: Any) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    is_listed = isinstance(items, list | tuple) and all(isinstance(each, str) for each in items)
    require(is_listed, name, "a string or a list of strings", value)
    return tuple(items)


def as_path(name: str, value: Any) -> Path:
    require(isinstance(value, str | os.PathLike), name, "a path", value)
    return Path(value)
