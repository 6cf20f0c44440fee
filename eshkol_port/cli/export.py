"""`export`."""

from __future__ import annotations

from json import loads
from pathlib import Path
from typing import Annotated

import typer

from eshkol_lang.errors import EshkolError
from eshkol_port.cli.options import (
    Allow,
    Folder,
    Force,
    Inputs,
    Json,
    flag,
    open_checked,
    optional_inputs,
)
from eshkol_port.cli.terminal import FAILED, note, show, show_result, working


def export(
    folder: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="Its suffix names the format.")
    ],
    opset: Annotated[
        int | None, typer.Option(help="For ONNX. Default: the original's, but at least 17.")
    ] = None,
    portable: Annotated[
        bool, flag("--portable", "Write a folder for the public Eshkol compiler.")
    ] = False,
    like: Annotated[
        str | None,
        typer.Option(metavar="CHECKPOINT", help="Name and orient the tensors as this one does."),
    ] = None,
    verify: Annotated[bool, flag("--verify", "Write it only if it matches the model.")] = False,
    inputs: Inputs = None,
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Write a model, as its source now defines it, in another format.

    Example: eshkol-port export tuned -o tuned.onnx --verify
    """
    if inputs and not verify:
        raise EshkolError("usage", "--inputs is only for --verify")
    if like is not None and verify:
        message = "--verify cannot check --like, whose output has no computation"
        raise EshkolError("usage", message, hint="load it in its framework, and compare there")
    model = open_checked(folder, allow, for_every_size=True)
    if verify:
        from eshkol_port.verification.round_trip import export_portable_verified, export_verified

        write = export_portable_verified if portable else export_verified
        arrays = optional_inputs(inputs, model)
        with working("exporting"):
            report = write(model, output, opset, force, arrays)
        facts = {"verification": loads(report.to_json())}
        if not json:
            show(str(report))
        if not report.passed:
            show_result(json, {"output": None, **facts})
            note(f"{output} was not written; without --verify it would be")
            raise typer.Exit(FAILED)
    else:
        with working("exporting"):
            if like is None:
                has_source, notes = model._export(output, opset, force, portable), []
            else:
                has_source, notes = False, model._export_like(output, like, opset, force, portable)
        for text in notes:
            note(text)
        if not has_source:
            note(f"{output} holds the weights, but not model.esk or any edit of it")
        facts = {"has_source": has_source, "notes": notes}
    show_result(json, {"output": str(output), **facts}, f"Wrote {output}.")
