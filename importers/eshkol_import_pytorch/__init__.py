"""The importer of PyTorch modules and exported programs."""

from eshkol_port.plugin import Registry, hookimpl
from eshkol_references import is_pytorch


@hookimpl
def register(registry: Registry) -> None:
    # A .pt2 file is never told by its content: under another name, nobody expects it to run code.
    registry.importer(
        "pytorch",
        "eshkol_import_pytorch.importer:import_pytorch",
        suffixes=[".pt2"],
        accepts=is_pytorch,
    )
