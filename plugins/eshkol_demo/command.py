"""A tour of the commands, on a model made for it."""

from __future__ import annotations

import itertools
import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from eshkol_lang.errors import EshkolError
from eshkol_port.cli import main

# Each step's title and command. A word that starts with @ is a file in the demo's folder.
_TOUR = (
    ("Port it to Eshkol", "import @tiny.onnx -o @tiny"),
    ("Check its values against ONNX Runtime, and its gradients", "verify @tiny --gradients"),
    (
        "Teach it whether most of a sentence's tokens are odd",
        "train @tiny --data @train.npz --loss cross-entropy --lr 0.003 --steps 200 -o @tuned",
    ),
    ("Run it on new sentences", "run @tuned --inputs @test.npz -o @scores.npz"),
    ("Export it, and check the export", "export @tuned -o @tuned.onnx --verify"),
    ("Export its weights alone", "export @tuned -o @tuned.safetensors"),
)


def demo(
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="DIR", help="A new folder. Default: eshkol-demo."),
    ] = None,
    requests: Annotated[
        bool, typer.Option("--requests", help="Only print the tutorial's data, as CSV.")
    ] = False,
) -> None:
    """Port, verify, train and export a small transformer, offline.

    Example: eshkol-port demo -o tour
    """
    if requests:
        print((resources.files("eshkol_demo") / "requests.csv").read_text("utf-8"), end="")
        return
    from eshkol_demo import material

    folder = _new_folder(output)
    material.write(folder)
    print(f"Made {folder / 'tiny.onnx'}, a transformer with random weights, and data for it.")
    for title, command in _TOUR:
        words = [str(folder / w[1:]) if w.startswith("@") else w for w in command.split()]
        print(f"\n# {title}\n$ eshkol-port {shlex.join(words)}", flush=True)
        if status := main(words):
            raise typer.Exit(status)
        if words[0] == "import":
            print("\n" + (folder / "tiny" / "model.esk").read_text(encoding="utf-8"), end="")
        if words[0] == "run":
            print(f"It gets {material.accuracy(folder):.0%} of them right.")
    print(f"\nEdit {folder / 'tuned' / 'model.esk'}, and run, train and export will follow.")


def _new_folder(asked: Path | None) -> Path:
    numbered = (Path(f"eshkol-demo-{number}") for number in itertools.count(2))
    folder = asked or next(
        p for p in itertools.chain([Path("eshkol-demo")], numbered) if not p.exists()
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EshkolError("output", f"cannot make the folder {folder}: {error.strerror}") from None
    if any(folder.iterdir()):
        raise EshkolError(
            "output", f"{folder} already exists and is not empty", hint="name a new one"
        )
    return folder
