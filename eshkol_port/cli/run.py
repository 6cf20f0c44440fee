"""`run`: a model on arrays, or a program."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from eshkol_lang.errors import EshkolError, listing
from eshkol_port import registry
from eshkol_port.cli.options import (
    Allow,
    Device,
    Force,
    Json,
    is_program,
    open_checked,
    read_inputs,
)
from eshkol_port.cli.terminal import show, show_json, show_table, working
from eshkol_port.tuning import use_device


def run(
    target: Annotated[
        Path, typer.Argument(metavar="DIR|PROGRAM.esk", help="A model folder, or a program.")
    ],
    inputs: Annotated[
        Path | None, typer.Option(metavar="IN.npz", help="Arrays named as the model's inputs.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npz", help="Default: print a summary."),
    ] = None,
    device: Device = None,
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Run a model on arrays, or run an Eshkol program.

    Example: eshkol-port run port --inputs inputs.npz -o outputs.npz
    """
    use_device(device)
    if not is_program(target):
        _run_model(target, inputs, output, json, force, allow)
    elif inputs or output or json:
        message = f"{target} is run as a program, which takes no --inputs, --output or --json"
        raise EshkolError("usage", message, hint="to run a model, name its folder")
    else:
        _run_program(target)


def _run_program(path: Path) -> None:
    import jax

    from eshkol_lang import limits
    from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file
    from eshkol_port.files.arrays import read_types
    from eshkol_port.model.folder import is_model_source, read_folder
    from eshkol_port.model.program import Sources

    plugins = registry.installed()
    with jax.enable_x64(True):
        if is_model_source(path):  # It has no authority, even when it is named as a program.
            sources = Sources(read_folder(path.parent, read_types), path.parent, plugins, ())
            with limits.counting_steps():
                raise typer.Exit(sources.interpreter.run_program(sources.main))
        interpreter = Interpreter(plugins, allow=PERMISSIONS, find_source=find_on_disk)
        raise typer.Exit(interpreter.run_program(read_file(path)))


def _run_model(
    folder: Path, inputs: Path | None, output: Path | None, json: bool, force: bool, allow: str
) -> None:
    import numpy as np

    from eshkol_lang.tensors.abstract import type_of
    from eshkol_port.files import npz
    from eshkol_port.files.output import check_file, new_file
    from eshkol_port.model.inputs import flattened

    if output:
        check_file(output, force=force)
    model = open_checked(folder, allow)
    if inputs is None and model.input_names:
        hint = f"pass --inputs IN.npz, holding {listing(model._program.inputs)}"
        raise EshkolError("input", "the model's inputs are missing", hint=hint)
    with working("running"):
        outputs = flattened(model(read_inputs(inputs, model) if inputs else {}))
    results = {name: x.astype(str) if x.dtype == object else x for name, x in outputs.items()}
    if output:
        with new_file(output, force=force) as draft:
            npz.write_npz(draft, results)
    if json:
        facts = {name: _described(x, has_values=not output) for name, x in results.items()}
        show_json({"output": output and str(output), "outputs": facts})
        return
    show_table(
        (name, str(type_of(x)), np.array2string(x.ravel(), 1000, 5, threshold=6, edgeitems=2))
        for name, x in results.items()
    )
    if output:
        show(f"Wrote {output}.")


def _described(array: Any, *, has_values: bool) -> dict[str, Any]:
    from eshkol_lang.tensors.dtypes import name_of

    type_ = {"dtype": name_of(array.dtype), "shape": array.shape}
    return type_ | ({"values": array.tolist()} if has_values else {})
