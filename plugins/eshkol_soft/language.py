"""The module `eshkol/soft`. It is all Eshkol, and so it checks and exports as any source does."""

from importlib import resources

from eshkol_port.plugin import BuiltinModule

module = BuiltinModule(file=resources.files(__package__) / "soft.esk")
