"""Every weight, under the name and with the axes that it had in the original."""

from pathlib import Path

from eshkol_port.files.arrays import write_safetensors
from eshkol_port.plugin import Export


def write(export: Export, path: Path) -> None:
    export.refuse_opset("safetensors")
    write_safetensors(path, export.outside_weights(), dict(export.provenance.metadata) or None)
