"""`fmt`: source laid out in the one standard way."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from eshkol_lang.errors import EshkolError
from eshkol_port.cli.options import Json, flag
from eshkol_port.cli.terminal import FAILED, note, show_result
from eshkol_port.files.output import check_file, new_file

_STDIN = "<stdin>"


def fmt(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH...", help="Files, folders of .esk files, or - for standard input."
        ),
    ],
    check: Annotated[
        bool, flag("--check", "Change nothing. List the files that would change, and exit with 1.")
    ] = False,
    json: Json = False,
) -> None:
    """Lay out Eshkol source within 100 columns, keeping its comments.

    Example: eshkol-port fmt port/model.esk
    """
    if paths == ["-"]:
        if json and not check:
            raise EshkolError("usage", "with -, the result is the source", hint="leave out --json")
        changed = _format_stream(check)
    elif "-" in paths:
        raise EshkolError("usage", "- cannot be mixed with files", hint="format them separately")
    else:
        changed = _format_files([Path(path) for path in paths], check)
    told = changed if check else [f"Formatted {name}." for name in changed if name != _STDIN]
    show_result(json, {"changed": changed}, *told)
    if check and changed:
        raise typer.Exit(FAILED)


def _format_stream(check: bool) -> list[str]:
    from eshkol_lang.syntax.formatter import format_file

    content = sys.stdin.buffer.read()
    formatted = format_file(_STDIN, content)
    if not check:
        sys.stdout.buffer.write(formatted)
    return [_STDIN] if formatted != content else []


def _format_files(paths: list[Path], check: bool) -> list[str]:
    """All are formatted before any is written, so that an error in one leaves each as it was."""
    from eshkol_lang.syntax.formatter import format_file

    try:
        files = {os.path.realpath(file): file for path in paths for file in _sources(path)}
        contents = {file: file.read_bytes() for file in files.values()}
    except OSError as error:
        raise EshkolError("file", f"cannot read {error.filename}: {error.strerror}") from None
    formatted = {file: format_file(str(file), content) for file, content in contents.items()}
    changes = {file: content for file, content in formatted.items() if content != contents[file]}
    if not check:
        _rewrite(changes)
    return [str(file) for file in changes]


def _sources(path: Path) -> list[Path]:
    if path.is_dir():
        found = sorted(file for file in path.rglob("*.esk") if _is_own(file, path))
        if not found:
            note(f"there is no .esk file in {path}")
        return found
    if path.exists() and path.suffix.lower() not in (".esk", ".scm", ".sld"):
        hint = f"if it is, use `eshkol-port fmt - < {path}`"
        raise EshkolError("usage", f"{path} is not named as Eshkol source", hint=hint)
    return [path]


def _is_own(file: Path, folder: Path) -> bool:
    """What is hidden or linked, as in `.venv`, is someone else's source."""
    is_hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    return file.is_file() and not file.is_symlink() and not is_hidden


def _rewrite(changes: dict[Path, bytes]) -> None:
    for file in changes:
        if not os.access(file, os.W_OK):  # Renaming over it would succeed.
            raise EshkolError("output", f"cannot write {file}: it is read-only")
        check_file(file.resolve(), force=True)
    for file, content in changes.items():
        with new_file(file.resolve(), force=True) as draft:
            draft.write_bytes(content)
            shutil.copymode(file, draft)
