"""`load-weights`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from eshkol_port.cli.options import Allow, Folder, Force, Json, open_model
from eshkol_port.cli.terminal import note, show_result, working


def load_weights(
    folder: Folder,
    checkpoint: Annotated[
        str,
        typer.Argument(
            metavar="CHECKPOINT",
            help="A safetensors file, an index of shards, their folder or an hf:// address.",
            show_default=False,
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR2", help="The new folder.")],
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Give a model the weights in a checkpoint.

    Example: eshkol-port load-weights port model.safetensors -o loaded
    """
    from eshkol_port.checkpoints.transfer import with_weights
    from eshkol_port.model.folder import check_target

    check_target(output, force=force)
    with working("loading"):
        model, notes = with_weights(open_model(folder, allow), checkpoint)
        model.save(output, force=force)
    for text in notes:
        note(text)
    show_result(json, {"output": str(output), "notes": notes}, f"Wrote {output}.")
