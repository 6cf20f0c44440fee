"""`quantize`."""

from __future__ import annotations

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_port import registry
from eshkol_port.cli.options import Allow, Folder, Force, Json, flag, open_checked
from eshkol_port.cli.terminal import note, show_result, working
from eshkol_port.quantizing.notes import without_warnings

if TYPE_CHECKING:
    from eshkol_port import Model

_ROWS, _BATCHES = 16, 32


def quantize(
    folder: Folder,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT", help="A new folder, or an .onnx file.")
    ],
    data: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="Typical inputs, to round activations too."),
    ] = None,
    tokenizer: Annotated[str | None, typer.Option(help="For data that is text.")] = None,
    text_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Default: text.")
    ] = None,
    target_column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column to leave out.")
    ] = None,
    method: Annotated[
        str, typer.Option(metavar="minmax|percentile|mse", help="How to find their ranges.")
    ] = "minmax",
    per_tensor: Annotated[
        bool, flag("--per-tensor", "One scale for a weight, and not one for each channel.")
    ] = False,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="GLOB", help="Weights to leave. May be repeated.")
    ] = None,
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Store a model's weights in 8 bits, and with data, round its activations.

    Example: eshkol-port quantize port --data train.npz -o small
    """
    from eshkol_port.quantizing.change import changes

    is_file = output.suffix.lower() == ".onnx"
    _check_output(output, folder, is_file, force)
    model = open_checked(folder, allow, for_every_size=True)
    with working("quantising"), without_warnings():
        inputs = data and _calibration(
            model, data, tokenizer, text_column or [], target_column or []
        )
        quantized = eshkol_port.quantize(
            model, inputs, method=method, per_channel=not per_tensor, exclude=exclude or ()
        )
        moved = changes(model, quantized, inputs) if inputs else {}
        (quantized.export if is_file else quantized.save)(output, force=force)
    for text in quantized.notes:
        note(text)
    if not data:
        note("without --data, only weights are quantised, and the outputs' change is not measured")
    before, after = _bytes(model), _bytes(quantized)
    sizes = f"from {_shown(before)} to {_shown(after)}, {after / before:.2f} times their size"
    facts = {name: change.facts() for name, change in moved.items()}
    show_result(
        json,
        {"output": str(output), "bytes_before": before, "bytes_after": after, "outputs": facts},
        f"Wrote {output}: the weights went {sizes}.",
        *(f"On {data}, {name} {change}." for name, change in moved.items()),
    )


def _calibration(
    model: Model, data: Path, tokenizer: str | None, texts: list[str], targets: list[str]
) -> Any:
    """An .npz file need not be examples in rows. Of other data, a sample is taken."""
    import jax

    from eshkol_port.data.examples import Examples, Reading

    if data.suffix.lower() in ("", ".npz") and not data.is_dir():
        return data
    with jax.enable_x64(True):
        examples = Examples(model, data, Reading(tokenizer, texts, targets, needs_target=False))
        size = min(_ROWS, len(examples.training))
        count = min(_BATCHES, len(examples.training) // size)
        return [examples.batch(x).inputs for x in islice(examples.training.forever(size, 0), count)]


def _check_output(output: Path, source: Path, is_file: bool, force: bool) -> None:
    from eshkol_port.files.output import check_file
    from eshkol_port.model.folder import check_target

    formats = {suffix for x in registry.installed().all("exporter") for suffix in x.suffixes}
    if not is_file and output.suffix.lower() in formats:
        message = f"quantize writes a model folder or an .onnx file, and not {output.name}"
        raise EshkolError("output", message, hint="write a folder, and export that")
    if output.resolve() == source.resolve():
        message = f"writing to {output} would lose its floats and its source"
        raise EshkolError("output", message, hint="choose another name")
    (check_file if is_file else check_target)(output, force=force)


def _bytes(model: Model) -> int:
    return sum(array.nbytes for array in model._weights.values())


def _shown(size: int) -> str:
    unit, name = (10**6, "MB") if size >= 10**6 else (10**3, "kB")
    return f"{size / unit:,.1f} {name}"
