"""From a PyTorch module, exported program or `.pt2` file to a port."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from eshkol_lang.errors import EshkolError
from eshkol_lang.extras import needing
from eshkol_port.model.port import Port


def import_pytorch(thing: Any, *, inputs: Any = None) -> Port:
    with needing("eshkol-port[pytorch]"):
        import onnxscript  # noqa: F401  PyTorch imports it only when the export is under way.
        import torch

    from eshkol_import_pytorch.conversion import blaming_pytorch
    from eshkol_import_pytorch.modules import port_module
    from eshkol_import_pytorch.programs import port_program
    from eshkol_references.pytorch import load_program

    if isinstance(thing, Path):
        hint = "a .pt2 file is written by torch.export.save, and best read by the same PyTorch"
        with blaming_pytorch(f"PyTorch cannot load {thing}", "file", hint):
            program = load_program(thing)
        return port_program(program, thing.stem, has_samples=inputs is not None)
    if isinstance(thing, torch.export.ExportedProgram):
        return port_program(thing, "model", has_samples=inputs is not None)
    if isinstance(thing, torch.nn.Module) and not isinstance(thing, torch.jit.ScriptModule):
        return port_module(thing, inputs)
    message = f"PyTorch's {type(thing).__name__} cannot be ported"
    raise EshkolError("usage", message, hint="give an nn.Module in Python, or an ExportedProgram")
