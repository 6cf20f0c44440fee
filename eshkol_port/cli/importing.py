"""`import`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import eshkol_port
from eshkol_lang.errors import counted, listing
from eshkol_port.cli.options import Force, Json, Ops, flag
from eshkol_port.cli.terminal import note, show_result, working

if TYPE_CHECKING:
    from eshkol_port import Model


def import_(
    file: Annotated[
        str, typer.Argument(metavar="MODEL", help="A file, an address, or FILE.py:NAME.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The new folder.")],
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="IN.npz", help="For FILE.py:NAME: samples to trace the model on."),
    ] = None,
    format: Annotated[
        str | None, typer.Option("--from", metavar="FORMAT", help="Default: told from the content.")
    ] = None,
    exact: Annotated[
        bool, flag("--exact", "For qLLM: the mathematics, in place of the C's arithmetic.")
    ] = False,
    dequantize: Annotated[
        bool, flag("--dequantize", "For ONNX: float weights that train, and no rounding.")
    ] = False,
    ops: Ops = None,
    json: Json = False,
    force: Force = False,
) -> None:
    """Port a model to a folder of Eshkol source and weights.

    Example: eshkol-port import model.onnx -o port
    """
    from eshkol_port.files.npz import read_npz
    from eshkol_port.model import folder
    from eshkol_port.verification import python_files

    folder.check_target(output, force=force)
    samples = inputs and {name: x for name, x in read_npz(inputs).items() if name != "target"}
    with working("importing"):
        model = eshkol_port.import_model(
            file, inputs=samples, format=format, exact=exact, dequantize=dequantize, ops=ops
        )
        model.save(output, force=force)
    for text in model.notes:
        note(text)
    _note_guesses(model)
    if python_files.is_named_by(file):
        note(f"to check the port, run eshkol-port verify {output} --against {file}")
    sizes = [array.size for array in model._trained().values()]
    count = model.source.count("\n")
    lines, weights = counted(count, "line"), counted(len(sizes), "tensor")
    numbers = counted(sum(sizes), "number")
    show_result(
        json,
        {"output": str(output), "lines": count, "parameters": sum(sizes), "notes": model.notes},
        f"Wrote {output}: {lines} of Eshkol, and {numbers} to train in {weights}.",
    )


def _note_guesses(model: Model) -> None:
    guessed = {path: model._roles[path] for path in model._guessed_roles}
    for role in sorted(set(guessed.values()), reverse=True):
        note(f"guessed the role {role} for {listing(p for p in guessed if guessed[p] == role)}")
    if guessed:
        note("to change one, write (weight PATH :role trained) or :role constant in model.esk")
