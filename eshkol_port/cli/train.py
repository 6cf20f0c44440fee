"""`train`."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import eshkol_port
from eshkol_lang.errors import EshkolError, counted
from eshkol_port.cli.cluster import joined
from eshkol_port.cli.options import Allow, Folder, Force, Json, Seed, open_checked
from eshkol_port.cli.settings import take_defaults
from eshkol_port.cli.terminal import INTERRUPTED, note, progress_bar, quietly, show_result, tell
from eshkol_port.tuning import use_device

if TYPE_CHECKING:
    from eshkol_port.model.model import Model
    from eshkol_port.training.checkpoints import RunFolder
    from eshkol_port.training.loop import Training


def _in(panel: str) -> Any:
    def option(help: str, *flags: str, metavar: str | None = None) -> Any:
        return typer.Option(*flags, help=help, metavar=metavar, rich_help_panel=panel)

    return option


data_, loss_, steps_, weights_, saving_, speed_ = map(
    _in, ("Data", "Loss and validation", "Steps", "What trains", "Checkpoints", "Speed and memory")
)
Count = int | None
Amount = float | None
Text = str | None
Texts = list[str] | None


def train(
    context: typer.Context,
    folder: Folder,
    data: Annotated[
        Path, data_("An .npz, safetensors, CSV, JSON Lines or text file, or a folder.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The new folder.")],
    config: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.toml",
            help="Defaults for the rest.",
            callback=take_defaults,
            is_eager=True,
        ),
    ] = None,
    tokenizer: Annotated[Text, data_("A tokenizer.json, or a name on the hub.")] = None,
    text_column: Annotated[Texts, data_("Default: text. Twice for pairs.", metavar="NAME")] = None,
    target_column: Annotated[Texts, data_("Default: target or label.", metavar="NAME")] = None,
    max_length: Annotated[Count, data_("In tokens. Default: the model's, up to 512.")] = None,
    shuffle: Annotated[bool, data_("Draw the examples in a new order on each pass.")] = True,
    loss: Annotated[
        Text,
        loss_("mse, cross-entropy, binary, next-token or contrastive.", metavar="NAME|FILE.esk"),
    ] = None,
    loss_on: Annotated[Text, loss_("Default: the first float output.", metavar="OUTPUT")] = None,
    class_axis: Annotated[Count, loss_("For cross-entropy. Default: told from the model.")] = None,
    validation: Annotated[Text, loss_("What to hold out.", metavar="SHARE|DATA")] = None,
    eval_every: Annotated[Count, loss_("Steps between validations. Default: an epoch.")] = None,
    patience: Annotated[Count, loss_("Stop after this many that are not the best.")] = None,
    steps: Annotated[Count, steps_("How many updates to make. Default: 100.")] = None,
    epochs: Annotated[Amount, steps_("Or how many passes over the data.")] = None,
    batch_size: Annotated[Count, steps_("Default: 16.")] = None,
    accumulate: Annotated[int, steps_("How many batches make one step.")] = 1,
    optimizer: Annotated[str, steps_("adam, adamw, sgd, or a plugin's.", metavar="NAME")] = "adam",
    learning_rate: Annotated[
        Amount, steps_("Default: 1e-4 for adam, 1e-3 for sgd.", "--lr")
    ] = None,
    schedule: Annotated[str, steps_("constant, linear or cosine.", metavar="NAME")] = "constant",
    warmup: Annotated[int, steps_("The steps in which the rate rises.")] = 0,
    momentum: Annotated[Amount, steps_("Default: 0.9 for adam, 0 for sgd.")] = None,
    weight_decay: Annotated[Amount, steps_("Default: 0.01 for adamw, else 0.")] = None,
    clip_norm: Annotated[Amount, steps_("The gradient's greatest length.")] = None,
    freeze: Annotated[Texts, weights_("Keep these weights as they are.", metavar="GLOB")] = None,
    only: Annotated[Texts, weights_("Train only these weights.", metavar="GLOB")] = None,
    lora: Annotated[Count, weights_("Train adapters of this rank.", metavar="RANK")] = None,
    lora_alpha: Annotated[Amount, weights_("Default: twice the rank.")] = None,
    lora_targets: Annotated[
        Texts, weights_("Default: each layer's matrix.", metavar="GLOB")
    ] = None,
    save_every: Annotated[Count, saving_("In steps. Default: every ten minutes.")] = None,
    resume: Annotated[bool, saving_("Go on from the last checkpoint.", "--resume")] = False,
    precision: Annotated[str, speed_("Of the products.", metavar="f32|bf16|f16")] = "f32",
    checkpoint_activations: Annotated[
        bool, speed_("Compute activations again, to keep fewer.", "--checkpoint-activations")
    ] = False,
    device: Annotated[
        Text, speed_("Default: a GPU, if JAX has one.", metavar="cpu|cuda[:N]")
    ] = None,
    devices: Annotated[Count, speed_("Share each batch among this many.")] = None,
    shard_weights: Annotated[bool, speed_("Share the weights too.", "--shard-weights")] = False,
    coordinator: Annotated[Text, speed_("Where process 0 listens.", metavar="HOST:PORT")] = None,
    processes: Annotated[Count, speed_("How many take part.")] = None,
    process_id: Annotated[Count, speed_("Which this is, from 0.")] = None,
    seed: Seed = 0,
    json: Json = False,
    force: Force = False,
    allow: Allow = "",
) -> None:
    """Train a model, and save the result as a new folder.

    Example: eshkol-port train port --data train.npz --loss cross-entropy --steps 20 -o tuned
    """
    import jax

    from eshkol_port.model.folder import check_target
    from eshkol_port.training.checkpoints import RunFolder
    from eshkol_port.training.options import Options
    from eshkol_port.training.run import Interrupted

    options = {k: x for k, x in context.params.items() if k in Options.__annotations__ and x != ()}
    for name, rival in (("steps", "epochs"), ("epochs", "steps")):
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE":
            is_filed = getattr(context.get_parameter_source(rival), "name", "") == "DEFAULT_MAP"
            options[rival] = None if is_filed else options[rival]
    with suppress(ValueError, TypeError):
        options["validation"] = float(validation)  # type: ignore[arg-type]
    named = output if output.name not in ("", "..") else output.resolve()
    run = RunFolder(named.with_name(f"{named.name}.run"), writes=not process_id)
    replaces = force or (resume and run.wrote(output))
    if run.writes:
        check_target(output, force=replaces)
    with joined(devices, coordinator, processes, process_id):
        use_device(device)
        # Weights that no one device can hold wait in the host's memory.
        with (
            jax.default_device(jax.local_devices(backend="cpu")[0])
            if shard_weights
            else nullcontext()
        ):
            model = _adapted(open_checked(folder, allow), lora, lora_alpha, lora_targets)
        try:
            with quietly(), progress_bar("step") as update:
                training = eshkol_port.train(
                    model,
                    data,
                    **options,
                    run_folder=run.path,
                    on_note=note,
                    progress=lambda step, total, value: update(step, total, f"loss {value:.5g}"),
                )
        except Interrupted as stop:
            tell(f"Stopped, and saved {stop.checkpoint}. Run the same command with --resume.")
            raise typer.Exit(INTERRUPTED) from None
    if run.writes:
        _write(training, output, run, force=replaces, keeps_run=bool(save_every or resume))
        _report(training, output, json)


def _adapted(model: Model, rank: int | None, alpha: float | None, targets: Texts) -> Model:
    if rank is not None:
        return eshkol_port.lora(model, rank=rank, alpha=alpha, target_modules=targets or ())
    if alpha is not None or targets:
        raise EshkolError("usage", "--lora-alpha and --lora-targets need --lora RANK")
    return model


def _write(
    training: Training, output: Path, run: RunFolder, *, force: bool, keeps_run: bool
) -> None:
    from eshkol_port.model.folder import write_folder
    from eshkol_port.training.checkpoints import LOG_FILE, PLOT_FILE

    extras = [file for name in (LOG_FILE, PLOT_FILE) if (file := run.path / name).exists()]
    try:
        write_folder(training.model._port(), output, force=force, extras=extras)
    except EshkolError as error:
        for checkpoint in run.checkpoints():
            error.hint = f"{checkpoint} is whole: when the output can be written, --resume"
        raise
    if not keeps_run:
        run.clear()


def _report(training: Training, output: Path, json: bool) -> None:
    examples = counted(training.measured_examples, "training example")
    measures = ", ".join(f"{name} {x:.5g}" for name, x in training.validation.items())
    facts = {name: x for name, x in vars(training).items() if name not in ("model", "history")}
    show_result(
        json,
        {"output": str(output), "steps": len(training.losses), **facts},
        f"Loss on {examples}: {training.loss_before:.5g} -> {training.loss_after:.5g}",
        *([f"Validation: {measures}"] if measures else []),
        f"Wrote {output} after {counted(len(training.losses), 'step')}.",
    )
