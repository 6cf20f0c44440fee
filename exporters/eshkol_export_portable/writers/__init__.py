"""How each op is written in the public dialect. A writer raises `Lacking` for what cannot be."""

from eshkol_export_portable.writers import arithmetic, attention, layers, structure
from eshkol_export_portable.writers.table import WRITERS

__all__ = ["WRITERS", "arithmetic", "attention", "layers", "structure"]
