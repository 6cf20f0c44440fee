"""`header` and `sample`."""

from __future__ import annotations

from importlib import resources
from typing import Annotated

import typer

import eshkol_qllm
from eshkol_lang.errors import EshkolError
from eshkol_port.cli.options import Allow, Folder, Json, Seed, open_model
from eshkol_port.cli.terminal import show_result, working


def header() -> None:
    """Print eshkol_qllm.h, with which a C program hands over its tensors.

    Example: eshkol-port header > eshkol_qllm.h
    """
    print((resources.files("eshkol_qllm") / "eshkol_qllm.h").read_text("utf-8"), end="")


def sample(
    folder: Folder,
    prompt: Annotated[str | None, typer.Option(help="The text to go on from.")] = None,
    tokens: Annotated[
        str | None, typer.Option(metavar="ID,ID,…", help="The ids to go on from, in its place.")
    ] = None,
    length: Annotated[int, typer.Option(help="How many tokens to add.")] = 200,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(help="Draw from only this many tokens.")] = None,
    seed: Seed = 0,
    json: Json = False,
    allow: Allow = "",
) -> None:
    """Draw text from a qLLM.

    Example: eshkol-port sample port --prompt "Once upon" --length 40
    """
    if (prompt is None) == (tokens is None):
        raise EshkolError("usage", "sample needs either --prompt or --tokens")
    words = (tokens or "").replace(",", " ").split()
    if not all(word.isascii() and word.isdecimal() for word in words):
        raise EshkolError("usage", f"--tokens takes ids, as in 3,1,4; got {tokens}")
    model, start = open_model(folder, allow), [*map(int, words)] if prompt is None else prompt
    with working("sampling"):
        drawn = eshkol_qllm.sample(
            model, start, length, temperature=temperature, top_k=top_k, seed=seed
        )
    if isinstance(drawn, str):
        show_result(json, {"text": drawn}, drawn)
    else:
        show_result(json, {"tokens": [*map(int, drawn)]}, ",".join(map(str, drawn)))
