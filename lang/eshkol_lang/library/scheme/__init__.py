"""The procedures and forms of Scheme that are written in Python."""

from typing import Any

from eshkol_lang.library.scheme import control, equivalence, lists, ports, text

VALUES: dict[str, Any] = {
    **control.library,
    **equivalence.library,
    **lists.library,
    **ports.library,
    **text.library,
}

PRELOADED_MODULES: tuple[str, ...] = ("stdlib",)
"""Modules of the public compiler whose names every file has anyway."""
