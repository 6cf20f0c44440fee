"""What several commands take."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_port.cli.terminal import quietly, tell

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
Device = Annotated[
    str | None,
    typer.Option(metavar="cpu|cuda[:N]", help="Where to compute. Default: a GPU, if JAX has one."),
]
Seed = Annotated[int, typer.Option(min=0, help="The seed of every random choice.")]
Allow = Annotated[
    str,
    typer.Option(
        metavar="files,python,c", help="What the model's source may use.", show_default=False
    ),
]


def is_program(path: Path) -> bool:
    try:
        return path.suffix.lower() in (".esk", ".scm") and not path.is_dir()
    except OSError as error:
        raise EshkolError("file", f"cannot read {path}: {error.strerror}") from None


def permissions(allow: str) -> list[str]:
    return allow.replace(",", " ").split()


def open_checked(folder: Path, allow: str, *, for_every_size: bool = False) -> Model:
    """Open a model unless `check` finds errors in it. All of them are shown.

    One that only some sizes meet is left to the inputs, unless the model is `for_every_size`.
    """
    from eshkol_lang.checking.equations import Narrowing
    from eshkol_port.model.checking import check_folder

    with quietly():  # Running finds what a brief check leaves, and an endless loop sooner.
        errors = check_folder(folder, permissions(allow), is_brief=not for_every_size).of("error")
    errors = [each for each in errors if for_every_size or not isinstance(each, Narrowing)]
    for error in errors[:-1]:
        tell(f"{error}\n")
    if errors:
        raise errors[-1]
    return open_model(folder, allow)


def open_model(folder: Path, allow: str) -> Model:
    with quietly():
        return eshkol_port.load(folder, allow=allow)


def read_inputs(path: Path, model: Model) -> dict[str, Any]:
    """Return the arrays in a file, which may be training data: a `target` is left out."""
    from eshkol_port.files.npz import read_npz

    return {n: x for n, x in read_npz(path).items() if n != "target" or n in model.input_names}


def optional_inputs(path: Path | None, model: Model) -> dict[str, Any] | None:
    return read_inputs(path, model) if path else None
