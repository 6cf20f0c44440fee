"""ONNX's operators in both directions: what the ONNX importer and exporter share.

Importing this package fills the table.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    if _module.name != f"{__name__}.manual":  # That is a program.
        importlib.import_module(_module.name)
