"""`import` and `export`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import eshkol_port
from eshkol_lang.errors import counted
from eshkol_port.cli.options import Allow, Folder, Force, open_model
from eshkol_port.cli.terminal import quietly, show


def import_(
    file: Annotated[Path, typer.Argument(metavar="MODEL", help="The file to port.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The new folder.")],
    format: Annotated[
        str | None, typer.Option("--from", metavar="FORMAT", help="Default: told from the content.")
    ] = None,
    force: Force = False,
) -> None:
    """Port a model to a folder of Eshkol source and weights."""
    from eshkol_port.model import folder

    folder.check_target(output, force=force)
    model = eshkol_port.import_model(file, format=format)
    model.save(output, force=force)
    sizes = [array.size for array in model._trained().values()]
    lines, weights = counted(model.source.count("\n"), "line"), counted(len(sizes), "tensor")
    show(f"Wrote {output}: {lines} of Eshkol, and {sum(sizes):,} numbers to train in {weights}.")


def export(
    folder: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A .onnx or .safetensors file.")
    ],
    opset: Annotated[
        int | None, typer.Option(help="For ONNX. Default: the original's, but at least 17.")
    ] = None,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Write a model, as its source now defines it, in another format."""
    model = open_model(folder, allow)
    with quietly():
        model.export(output, opset=opset, force=force)
    show(f"Wrote {output}.")
