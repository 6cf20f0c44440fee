"""Outputs are written beside their target and renamed, so that none is ever half there."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eshkol_lang.errors import EshkolError

_FORCE_HINT = "choose another name, or pass --force to replace it"
_MODEL_FOLDER = "a model folder"


def check_file(target: Path, *, force: bool) -> None:
    """Refuse now what `new_file` would refuse, before any long work."""
    _check_place(target)
    if target.is_dir():
        raise EshkolError("output", f"{target} is a folder", hint="name a file to write")
    if os.path.lexists(target) and not force:
        raise EshkolError("output", f"{target} already exists", hint=_FORCE_HINT)


def check_folder(
    target: Path, *, force: bool, replaceable: Callable[[Path], bool], kind: str = _MODEL_FOLDER
) -> None:
    """Refuse now what `new_folder` would refuse. `kind` says what is `replaceable`."""
    _check_place(target)
    if not os.path.lexists(target) or (target.is_dir() and not any(target.iterdir())):
        return
    if not replaceable(target):
        message = f"{target} already exists and is not {kind}"
        raise EshkolError(
            "output", message, hint="choose another name; --force will not replace it"
        )
    if not force:
        raise EshkolError("output", f"{target} already exists", hint=_FORCE_HINT)


def _check_place(target: Path) -> None:
    """Only a trial shows that a place can be written."""
    with _workspace(target) as workspace:
        (workspace / target.name).touch()


@contextmanager
def new_file(target: Path, *, force: bool) -> Iterator[Path]:
    """Yield a path to write. It becomes `target`, and files written beside it go along."""
    check_file(target, force=force)
    with _workspace(target) as workspace:
        draft = workspace / target.name
        yield draft
        companions = [path for path in workspace.iterdir() if path != draft]
        for path in companions:
            check_file(target.with_name(path.name), force=force)
        for path in (*companions, draft):
            path.replace(target.with_name(path.name))


@contextmanager
def new_folder(
    target: Path, *, force: bool, replaceable: Callable[[Path], bool], kind: str = _MODEL_FOLDER
) -> Iterator[Path]:
    """Yield an empty folder to fill, which then becomes `target`."""
    check_folder(target, force=force, replaceable=replaceable, kind=kind)
    target = target.resolve()
    with _workspace(target) as workspace:
        draft, old = workspace / "new", workspace / "old"
        draft.mkdir()
        yield draft
        if target.exists():
            target.rename(old)
        try:
            draft.rename(target)
        except BaseException:
            if old.exists():
                old.rename(target)
            raise


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """Yield a scratch folder beside `target`. On failure, remove the folders made to hold it."""
    made = [folder for folder in target.absolute().parents if not os.path.lexists(folder)]
    workspace = None
    try:
        if not target.parent.exists():  # Otherwise a file in the way is reported as "exists".
            target.parent.mkdir(parents=True, exist_ok=True)
        workspace = Path(tempfile.mkdtemp(prefix=".eshkol-port-", dir=target.parent))
        yield workspace
    except OSError as error:
        raise EshkolError("output", f"cannot write {target}: {error.strerror or error}") from None
    finally:
        if workspace:
            shutil.rmtree(workspace, ignore_errors=True)
        for folder in made:
            with suppress(OSError):  # It is not empty if all went well.
                folder.rmdir()
