"""`graph`, `profile`, `debug-gradients` and `diff`."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

import typer

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_port.cli.options import (
    Allow,
    Device,
    Folder,
    Force,
    Json,
    Seed,
    flag,
    open_checked,
    open_model,
    optional_inputs,
)
from eshkol_port.cli.terminal import FAILED, show, tell, working
from eshkol_port.files.output import check_file, new_file
from eshkol_port.tuning import use_device

Sample = Annotated[Path | None, typer.Option(metavar="IN.npz", help="Default: small seeded ones.")]


def _format_of(output: Path, formats: Collection[str], force: bool) -> str:
    if (format := output.suffix.lower()[1:]) not in formats:
        hint = f"end it in {' or '.join(f'.{each}' for each in formats)}"
        raise EshkolError("output", f"cannot draw {output.name}", hint=hint)
    check_file(output, force=force)
    return format


def _report(result: Any, json: bool) -> None:
    show(result.to_json() if json else str(result))


def graph(
    folder: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.svg|.html", help="The picture.")
    ],
    inputs: Sample = None,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Draw a model by its functions, with its shapes, dtypes and costly parts.

    Example: eshkol-port graph port -o graph.html
    """
    format = _format_of(output, ("svg", "html"), force)
    model = open_checked(folder, allow)
    with working("drawing"):
        text = eshkol_port.graph(model, optional_inputs(inputs, model), format=format)
    with new_file(output, force=force) as draft:
        draft.write_text(text, "utf-8")
    show(f"Wrote {output}.")


def profile(
    folder: Folder,
    inputs: Sample = None,
    device: Device = None,
    json: Json = False,
    allow: Allow = "",
) -> None:
    """Measure a model's time, FLOPs, memory and bandwidth, by function and by line.

    Example: eshkol-port profile port --inputs inputs.npz
    """
    use_device(device)
    model = open_checked(folder, allow)
    with working("measuring"):
        result = eshkol_port.profile(model, optional_inputs(inputs, model))
    _report(result, json)


def debug_gradients(
    context: typer.Context,
    folder: Folder,
    data: Annotated[Path, typer.Option(help="Training data, as train takes it.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.svg|.png", help="A plot.")
    ] = None,
    loss: Annotated[str | None, typer.Option(metavar="NAME|FILE.esk", help="As in train.")] = None,
    loss_on: Annotated[str | None, typer.Option(metavar="OUTPUT", help="As in train.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="As in train.")] = None,
    text_column: Annotated[list[str] | None, typer.Option(help="As in train.")] = None,
    target_column: Annotated[list[str] | None, typer.Option(help="As in train.")] = None,
    max_length: Annotated[int | None, typer.Option(help="As in train.")] = None,
    class_axis: Annotated[int | None, typer.Option(help="As in train.")] = None,
    freeze: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="As in train.")] = None,
    only: Annotated[list[str] | None, typer.Option(metavar="GLOB", help="As in train.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Default: 16.")] = None,
    precision: Annotated[str, typer.Option(metavar="f32|bf16|f16", help="As in train.")] = "f32",
    vanishing: Annotated[float, typer.Option(help="No element is this large.")] = 1e-7,
    exploding: Annotated[float, typer.Option(help="An element is larger.")] = 1e3,
    seed: Seed = 0,
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Find the weights whose gradients are NaN, vanish or explode, on the first batch of training.

    Example: eshkol-port debug-gradients port --data train.npz -o gradients.svg
    """
    from eshkol_port.insight.gradient_plot import plotted
    from eshkol_port.training.options import Options

    format = output and _format_of(output, ("svg", "png"), force)
    known = Options.__annotations__.keys() - {"force"}
    options = {k: x for k, x in context.params.items() if k in known and x != ()}
    model = open_checked(folder, allow)
    with working("differentiating"):
        report = eshkol_port.debug_gradients(
            model, data, vanishing=vanishing, exploding=exploding, **options
        )
    _report(report, json)
    if output and format:
        with new_file(output, force=force) as draft:
            draft.write_bytes(plotted(report.weights, format))
        tell(f"Wrote {output}.")
    if not report.is_finite:
        raise typer.Exit(FAILED)


def diff(
    first: Annotated[Path, typer.Argument(metavar="A", help="A model folder, or a file to port.")],
    second: Annotated[Path, typer.Argument(metavar="B", help="Another.")],
    inputs: Sample = None,
    check: Annotated[bool, flag("--check", "Exit with 1 if they differ.")] = False,
    json: Json = False,
    allow: Allow = "",
) -> None:
    """Show what changed between two models, in source, weights and outputs.

    Example: eshkol-port diff port tuned
    """
    with working("comparing"):
        a, b = (
            open_model(path, allow) if path.is_dir() else eshkol_port.import_model(path)
            for path in (first, second)
        )
        result = eshkol_port.diff(a, b, optional_inputs(inputs, a))
    _report(result, json)
    if check and not result.is_empty:
        raise typer.Exit(FAILED)
