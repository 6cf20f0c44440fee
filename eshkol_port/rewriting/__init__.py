"""Rules that make a graph say what it computes in fewer, larger ops. Each keeps the values.

Importing this package fills the engine's table.
"""

from eshkol_port.rewriting import (  # noqa: F401
    activations,
    attention,
    broadcasts,
    joins,
    layers,
    norms,
    positions,
    rotary,
    views,
)
from eshkol_port.rewriting.engine import rewrite

__all__ = ["rewrite"]
