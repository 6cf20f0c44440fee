"""`inspect`."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

import eshkol_port
from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_port.cli.options import Allow, Json, Ops, flag, open_model, optional_inputs
from eshkol_port.cli.terminal import FAILED, show, show_json, show_table, working


def inspect(
    target: Annotated[
        Path, typer.Argument(metavar="DIR|MODEL", help="A model folder, or a file to try porting.")
    ],
    weights: Annotated[bool, flag("--weights", "List every weight.")] = False,
    stablehlo: Annotated[bool, flag("--stablehlo", "Print the code that XLA compiles.")] = False,
    inputs: Annotated[
        Path | None, typer.Option(metavar="IN.npz", help="For --stablehlo: their shapes.")
    ] = None,
    ops: Ops = None,
    json: Json = False,
    allow: Allow = "",
) -> None:
    """Show a model's inputs, outputs, weights and ops, or what keeps a file from being ported.

    Example: eshkol-port inspect port --weights
    """
    from eshkol_port.insight.lowered import as_stablehlo
    from eshkol_port.model.summary import summarize

    if inputs and not stablehlo:
        raise EshkolError("usage", "--inputs is only for --stablehlo")
    try:
        is_folder = target.is_dir()
        model = (
            open_model(target, allow) if is_folder else eshkol_port.import_model(target, ops=ops)
        )
    except EshkolError as error:
        if error.code != "unsupported" or is_folder:
            raise
        _show_blockers(error, json)
        raise typer.Exit(FAILED) from None
    with working("inspecting"):
        summary = summarize(model)
        if stablehlo:
            summary["stablehlo"] = as_stablehlo(model, optional_inputs(inputs, model))
    summary |= {} if is_folder else {"ports": True, "blockers": []}
    if json:
        show_json(summary)
        return
    if stablehlo:
        show(summary["stablehlo"])
        return
    show_table(_overview(summary))
    if weights:
        show()
        show_table(
            (path, f"{each['dtype']} [{' '.join(map(str, each['shape']))}]", each["role"])
            for path, each in summary["weights"].items()
        )


def _show_blockers(error: EshkolError, json: bool) -> None:
    blockers = getattr(error, "blockers", [error.message])
    if json:
        show_json({"ports": False, "blockers": blockers, "hint": error.hint})
        return
    show_table([("ports", "no"), *(("blocked by", each) for each in blockers)])
    if error.hint:
        show(f"hint: {error.hint}")


def _overview(summary: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    if "ports" in summary:
        yield "ports", "yes"
    if original := summary["original"]:
        opset = f", opset {original['opset']}" if original["opset"] else ""
        yield "original", f"{original['path']} ({original['format']}{opset})"
    if steps := summary["trained_steps"]:
        yield "history", f"trained for {counted(steps, 'step')}"
    for side in ("input", "output"):
        for name, type_ in (summary[f"{side}s"] or {}).items():
            yield side, f"{name} : {type_ or 'any tensor'}"
    weights = summary["weights"]
    for role in sorted({each["role"] for each in weights.values()}, reverse=True):
        sizes = [math.prod(each["shape"]) for each in weights.values() if each["role"] == role]
        yield role, f"{counted(sum(sizes), 'number')} in {counted(len(sizes), 'tensor')}"
    if unread := [path for path, each in weights.items() if not each["read"]]:
        yield "never read", listing(unread)
    if summary["ops"] is None:
        yield "ops", f"unknown: {summary['unknown']}"
    else:
        yield "ops", listing((f"{name} ({count})" for name, count in summary["ops"].items()), 99)
