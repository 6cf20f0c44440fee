"""How a Python caller learns what was not quantised."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager


class Note(UserWarning):
    """Something that `quantize` left as it was."""


def without_warnings() -> AbstractContextManager[None]:
    """For a caller that shows the model's notes in its own way."""
    return warnings.catch_warnings(action="ignore", category=Note)
