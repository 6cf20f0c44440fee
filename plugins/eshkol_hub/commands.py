"""`generate-model-card` and `push-to-hub`."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from eshkol_lang.errors import listing
from eshkol_port.cli.options import Folder, Force, Json, flag, open_checked
from eshkol_port.cli.terminal import note, quietly, show, show_json


def generate_model_card(
    folder: Folder,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="README.md", help="Default: print it.")
    ] = None,
    repo: Annotated[
        str | None, typer.Option(metavar="OWNER/NAME", help="Where on the hub it will be.")
    ] = None,
    force: Force = False,
) -> None:
    """Write a README for the hub, of what a model's files show.

    Example: eshkol-port generate-model-card tuned --repo me/tuned -o README.md
    """
    from eshkol_hub import card
    from eshkol_port.files.output import new_file

    with quietly():
        text = card.generate_model_card(open_checked(folder, ""), repo=repo)
    if output is None:
        show(text.removesuffix("\n"))
        return
    with new_file(output, force=force) as draft:
        draft.write_text(text, encoding="utf-8", newline="\n")
    show(f"Wrote {output}.")


def push_to_hub(
    folder: Folder,
    repo: Annotated[str, typer.Option(metavar="OWNER/NAME", help="It is made if need be.")],
    private: Annotated[
        bool, flag("--private", "Make it private, and refuse a public one.")
    ] = False,
    readme: Annotated[
        Path | None,
        typer.Option(metavar="FILE.md", help="Default: generated, unless someone wrote one there."),
    ] = None,
    json: Json = False,
) -> None:
    """Upload a model and its card to the Hugging Face hub, in one commit.

    Example: eshkol-port push-to-hub tuned --repo me/tuned --private
    """
    from eshkol_hub.pushing import README, push
    from eshkol_lang.interpreter import read_file

    text = None if readme is None else read_file(readme).text
    with quietly():
        pushed = push(open_checked(folder, ""), repo, private, text)
    if readme is None and (folder / README).exists():
        pushed.notes.append(f"{folder / README} was not uploaded; --readme would do so")
    for each in pushed.notes:
        note(each)
    if json:
        show_json(asdict(pushed))
    else:
        audience = "private" if pushed.private else "public"
        show(f"Pushed {listing(pushed.files)} to {repo}, which is {audience}: {pushed.url}")
