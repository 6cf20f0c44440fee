"""What a plugin imports.

A plugin is a module in the entry point group `eshkol_port`, with one function:

    @hookimpl
    def register(registry: Registry) -> None:
        registry.optimizer("lion", "my_package.lion:lion")
"""

from typing import TYPE_CHECKING

from eshkol_lang.errors import EshkolError
from eshkol_port._lazy import lazy_attributes
from eshkol_port.protocols import (
    Exporter,
    Fetched,
    Fetcher,
    FolderExporter,
    Importer,
    Manifold,
    Optimizer,
    OptimizerSettings,
    Reference,
)
from eshkol_port.registry import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_lang.extras import needing
    from eshkol_lang.library.standard import BuiltinModule
    from eshkol_lang.tensors.abstract import TensorType
    from eshkol_lang.tensors.op import op
    from eshkol_port.bridge.procedures import differentiations, ensure, procedure
    from eshkol_port.bridge.values import Callback, Symbol
    from eshkol_port.model.export import Export
    from eshkol_port.model.port import Port

__all__ = [
    "BuiltinModule",
    "Callback",
    "EshkolError",
    "Export",
    "Exporter",
    "Fetched",
    "Fetcher",
    "FolderExporter",
    "Importer",
    "Manifold",
    "Optimizer",
    "OptimizerSettings",
    "Port",
    "Reference",
    "Registry",
    "Symbol",
    "TensorType",
    "differentiations",
    "ensure",
    "hookimpl",
    "needing",
    "op",
    "procedure",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_lang.extras": ["needing"],
        "eshkol_lang.library.standard": ["BuiltinModule"],
        "eshkol_lang.tensors.abstract": ["TensorType"],
        "eshkol_lang.tensors.op": ["op"],
        "eshkol_port.bridge.procedures": ["differentiations", "ensure", "procedure"],
        "eshkol_port.bridge.values": ["Callback", "Symbol"],
        "eshkol_port.model.export": ["Export"],
        "eshkol_port.model.port": ["Port"],
    },
)
