"""`verify`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import eshkol_port
from eshkol_port.cli.options import (
    Allow,
    Device,
    Folder,
    Force,
    Inputs,
    Json,
    Seed,
    flag,
    open_model,
    optional_inputs,
)
from eshkol_port.cli.terminal import FAILED, progress_bar, quietly, show, working
from eshkol_port.tuning import use_device


def verify(
    folder: Folder,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="REF",
            help="A model file or folder, .npz, .pt2, FILE.py:NAME or a C library."
            " Default: the file that was imported.",
        ),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="NAME", help="What runs it, such as onnx-reference.")
    ] = None,
    inputs: Inputs = None,
    gradients: Annotated[bool, flag("--gradients", "Check every gradient too.")] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="Relative. Default: from the dtype and the rounding error.")
    ] = None,
    gradient_tolerance: Annotated[
        float | None, typer.Option(help="The same, for gradients.")
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    json: Json = False,
    page: Annotated[
        Path | None, typer.Option("--report", metavar="FILE.html", help="Also write a web page.")
    ] = None,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Compare a model with its original, and find the line at fault. Exit 1 if they differ.

    Example: eshkol-port verify port --gradients
    """
    from eshkol_port.files import output

    replaces = force or (page is not None and _is_a_report(page))
    if page:
        output.check_file(page, force=replaces)
    use_device(device)
    model = open_model(folder, allow)
    arrays = optional_inputs(inputs, model)
    with quietly(), progress_bar("gradients") if gradients else working("verifying") as update:
        report = eshkol_port.verify(
            model,
            against,
            reference=reference,
            inputs=arrays,
            gradients=gradients,
            depths=page is not None,
            tolerance=tolerance,
            gradient_tolerance=gradient_tolerance,
            seed=seed,
            allow=allow,
            progress=update and (lambda done, total: update(done, total, "")),
        )
    show(report.to_json() if json else str(report))
    if page:
        with output.new_file(page, force=replaces) as draft:
            draft.write_text(report.to_html(), "utf-8", "xmlcharrefreplace")
    if not report.passed:
        raise typer.Exit(FAILED)


def _is_a_report(page: Path) -> bool:
    """One is replaced without --force: a stale report is worse than a lost one."""
    from eshkol_port.files.identify import head_of
    from eshkol_port.verification.page import OPENING

    return page.is_file() and head_of(page).startswith(OPENING.encode())
