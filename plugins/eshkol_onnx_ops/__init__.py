"""ONNX's operators in both directions: what the ONNX importer and exporter share.

Importing this package fills the table.
"""

from eshkol_onnx_ops import elementwise, indexing, layers, reductions, spatial, structure

__all__ = ["elementwise", "indexing", "layers", "reductions", "spatial", "structure"]
