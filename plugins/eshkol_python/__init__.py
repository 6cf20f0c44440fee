"""Python from Eshkol, and Eshkol from Python."""

from typing import TYPE_CHECKING

from eshkol_port._lazy import lazy_attributes
from eshkol_port.plugin import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_python.exporting import load

__all__ = ["load"]

__getattr__ = lazy_attributes(__name__, {"eshkol_python.exporting": ["load"]})


@hookimpl
def register(registry: Registry) -> None:
    registry.module(
        "eshkol/python",
        "eshkol_python.language:module",
        prelude=[
            *("import-python", "export-to-python", "python-object?", "python->eshkol"),
            *("python-attribute", "python-set-attribute!", "python-item", "python-set-item!"),
            "python-with",
        ],
    )
