"""ONNX's operators in both directions: what the ONNX importer and exporter share.

Importing this package fills the table.
"""

from eshkol_onnx_ops import elementwise, extras, indexing, layers, reductions, spatial, structure

__all__ = ["elementwise", "extras", "indexing", "layers", "reductions", "spatial", "structure"]
