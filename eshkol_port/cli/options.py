"""What several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import eshkol_port
from eshkol_port.cli.terminal import quietly

if TYPE_CHECKING:
    from eshkol_port import Model


def flag(name: str, help: str) -> Any:
    """Return an option that takes no value. Typer's help would show `<bool>` after it."""
    return typer.Option(name, help=help, metavar="")


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A model folder.", show_default=False)]
Force = Annotated[bool, flag("--force", "Replace the output if it exists.")]
Ops = Annotated[
    Path | None,
    typer.Option(metavar="FILE.esk", help="Definitions of operators that the importer lacks."),
]
Json = Annotated[bool, flag("--json", "Print the result as JSON.")]
Inputs = Annotated[
    Path | None, typer.Option(metavar="IN.npz", help="Default: seeded, at several sizes.")
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of every random choice.")]
Allow = Annotated[
    str,
    typer.Option(
        metavar="files,python,c", help="What the model's source may use.", show_default=False
    ),
]


def open_model(folder: Path, allow: str) -> Model:
    with quietly():
        return eshkol_port.load(folder, allow=allow)


def read_inputs(path: Path, model: Model) -> dict[str, Any]:
    """Return the arrays in a file, which may be training data: a `target` is left out."""
    from eshkol_port.files.arrays import read_npz

    return {n: x for n, x in read_npz(path).items() if n != "target" or n in model.input_names}
