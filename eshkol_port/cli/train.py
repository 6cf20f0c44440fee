"""`train`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import eshkol_port
from eshkol_lang.errors import counted
from eshkol_port.cli.options import Allow, Folder, Force, Seed, open_checked
from eshkol_port.cli.terminal import note, progress_bar, quietly, show


def train(
    folder: Folder,
    data: Annotated[
        Path, typer.Option(metavar="DATA.npz", help="Arrays named as the inputs, and target.")
    ],
    loss: Annotated[
        str, typer.Option(metavar="NAME|FILE.esk", help="mse, cross-entropy, or your own.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The new folder.")],
    optimizer: Annotated[
        str, typer.Option(metavar="NAME", help="adam, adamw, sgd, or a plugin's.")
    ] = "adam",
    lr: Annotated[
        float | None, typer.Option(help="The learning rate. Default: 1e-4 for adam, 1e-3 for sgd.")
    ] = None,
    steps: Annotated[int, typer.Option(help="How many updates to make.")] = 100,
    schedule: Annotated[
        str, typer.Option(metavar="NAME", help="How the rate falls: constant, linear or cosine.")
    ] = "constant",
    warmup: Annotated[int, typer.Option(help="The steps in which the rate rises.")] = 0,
    momentum: Annotated[
        float | None, typer.Option(help="Default: 0.9 for adam, 0 for sgd.")
    ] = None,
    weight_decay: Annotated[
        float | None, typer.Option(help="Default: 0.01 for adamw, else 0.")
    ] = None,
    clip_norm: Annotated[float | None, typer.Option(help="The gradient's greatest length.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Default: 16.")] = None,
    loss_on: Annotated[
        str | None, typer.Option(metavar="OUTPUT", help="Default: the first float output.")
    ] = None,
    class_axis: Annotated[
        int | None, typer.Option(help="For cross-entropy. Default: told from the model and data.")
    ] = None,
    seed: Seed = 0,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Train a model, and save the result as a new folder."""
    from eshkol_port.files.arrays import read_npz
    from eshkol_port.model.folder import check_target

    check_target(output, force=force)
    model, arrays = open_checked(folder, allow), read_npz(data)
    with quietly(), progress_bar("step") as update:
        training = eshkol_port.train(
            model,
            arrays,
            loss=loss,
            optimizer=optimizer,
            learning_rate=lr,
            steps=steps,
            schedule=schedule,
            warmup=warmup,
            momentum=momentum,
            weight_decay=weight_decay,
            clip_norm=clip_norm,
            batch_size=batch_size,
            loss_on=loss_on,
            class_axis=class_axis,
            seed=seed,
            progress=lambda step, value: update(step, steps, f"loss {value:.5g}"),
        )
    training.model.save(output, force=force)
    for text in training.notes:
        note(text)
    examples = counted(training.measured_examples, "training example")
    show(f"Loss on {examples}: {training.loss_before:.5g} -> {training.loss_after:.5g}")
    show(f"Wrote {output} after {counted(steps, 'step')}.")
