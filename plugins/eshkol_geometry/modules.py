"""The modules that this plugin has in Eshkol."""

from importlib import resources

from eshkol_geometry import procedures
from eshkol_port.plugin import BuiltinModule

_FILES = resources.files("eshkol_geometry")

geometry = BuiltinModule(values=procedures.library, file=_FILES / "geometry.esk")
manifold = BuiltinModule(file=_FILES / "manifold.esk")
