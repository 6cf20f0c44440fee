"""ONNX's operators in both directions: what the ONNX importer and exporter share.

Importing this package fills the table.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
