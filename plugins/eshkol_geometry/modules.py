"""The modules that this plugin has in Eshkol."""

from importlib import resources

from eshkol_port.plugin import BuiltinModule

manifold = BuiltinModule(file=resources.files("eshkol_geometry") / "manifold.esk")
