"""An object in a Python file, which the command line names as `file.py:name`."""

from __future__ import annotations

import inspect
import os
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError
from eshkol_port.files.identify import head_of

_TARGET = re.compile(r"(.*\.py)(?::(\w+))?")


def is_named_by(target: str | os.PathLike[str]) -> bool:
    return _TARGET.fullmatch(os.fspath(target)) is not None


def load(target: str | os.PathLike[str], code: str = "reference") -> Any:
    """Return the object, by default `model`. A class, or a function of nothing, makes it.

    `code` is that of any error.
    """
    match = _TARGET.fullmatch(os.fspath(target))
    assert match
    path, name = Path(match[1]), match[2] or "model"
    head_of(path)
    sys.path.insert(0, folder := str(path.parent))
    try:
        found = runpy.run_path(str(path)).get(name)
        is_maker = inspect.isfunction(found) and not inspect.signature(found).parameters
        found = found() if is_maker or inspect.isclass(found) else found  # type: ignore[misc]
    except (Exception, SystemExit) as error:
        raise EshkolError(code, f"{path} raises {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    if found is None:
        raise EshkolError(code, f"{path} defines no {name}", hint=f"write {path}:NAME")
    return found
