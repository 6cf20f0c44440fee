"""Python packages that only an extra installs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from eshkol_lang.errors import EshkolError


@contextmanager
def needing(requirement: str) -> Iterator[None]:
    """Import inside this what `requirement` installs, when it is first used."""
    try:
        with jax.core.eval_context():  # A module's constants must not belong to a trace.
            yield
    except ImportError as error:
        message = f"a Python package that this needs cannot load: {error}"
        if isinstance(error, ModuleNotFoundError) and error.name:
            message = f"this needs the Python package {error.name.partition('.')[0]}"
        raise EshkolError("plugin", message, hint=f'run pip install "{requirement}"') from None
