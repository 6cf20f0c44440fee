"""`verify`, and how its report reads."""

from __future__ import annotations

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

import eshkol_port
from eshkol_lang.errors import counted
from eshkol_port.cli.options import Allow, Folder, Json, Seed, flag, open_model, read_inputs
from eshkol_port.cli.terminal import FAILED, progress_bar, quietly, show, show_table
from eshkol_port.verification.report import Check, Report


def verify(
    folder: Folder,
    against: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: the file that was imported.")
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="IN.npz", help="Default: seeded, at several sizes.")
    ] = None,
    gradients: Annotated[
        bool, flag("--gradients", "Check gradients against float64 differences too.")
    ] = False,
    tolerance: Annotated[
        float | None, typer.Option(help="Relative, for values. Default: 1e-4 in float32.")
    ] = None,
    seed: Seed = 0,
    json: Json = False,
    allow: Allow = "",
) -> None:
    """Compare a model with its original. Exit 1 if they differ."""
    model = open_model(folder, allow)
    arrays = read_inputs(inputs, model) if inputs else None
    with quietly(), progress_bar("gradients") if gradients else nullcontext() as update:
        report = eshkol_port.verify(
            model,
            against,
            inputs=arrays,
            gradients=gradients,
            tolerance=tolerance,
            seed=seed,
            progress=update and (lambda done, total: update(done, total, "")),
        )
    if json:
        print(report.to_json())
    else:
        _show(report)
    if not report.passed:
        raise typer.Exit(FAILED)


def _show(report: Report) -> None:
    values = [check for check in report.checks if check.kind == "value"]
    gradients = [check for check in report.checks if check.kind == "gradient"]
    show(f"Values, against {report.reference}:")
    show_table(([*_cells(check), check.case, check.note] for check in values), "  ")
    if gradients:
        show("Gradients, against float64 central differences:")
        passed = [check for check in gradients if check.status == "pass"]
        rows = [[*_cells(c), c.note] for c in gradients if c.status != "pass" or c.note]
        if plain := [check for check in passed if not check.note]:
            status, _, error = _cells(max(plain, key=lambda check: check.error or 0))
            rows.insert(0, [status, counted(len(plain), "tensor"), error, plain[0].case])
        show_table(rows, "  ")
    for text in report.notes:
        show(f"note: {text}")
    show(_verdict(report))


def _cells(check: Check) -> list[str]:
    error = ""
    if check.error is not None and check.status != "not checked":
        error = f"error {check.error:.1e} (limit {check.tolerance:g})"
    return ["FAIL" if check.status == "fail" else check.status, check.name, error]


def _verdict(report: Report) -> str:
    statuses = [check.status for check in report.checks]
    if failed := statuses.count("fail"):
        return f"FAILED: {failed} of {counted(len(statuses), 'check')}."
    if not report.passed:
        return "NOT VERIFIED: these inputs show nothing about part of the model. Try --inputs."
    skipped = statuses.count("not checked")
    passed = f"Passed {counted(len(statuses) - skipped, 'check')}"
    return f"{passed}; {skipped} could not be made." if skipped else f"{passed}."
