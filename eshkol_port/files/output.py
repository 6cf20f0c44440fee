"""Outputs are written beside their target and renamed, so that none is ever half there."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from eshkol_lang.errors import EshkolError
from eshkol_port.files import disk

_PREFIX, _SUFFIX, _NEW, _OLD = ".eshkol-port-", ".scratch", "new", "old"
_MODEL_FOLDER = "a model folder"


def check_file(target: Path, *, force: bool) -> None:
    """Refuse now what `new_file` would refuse, before any long work."""
    _check_place(target)
    if target.is_dir():
        raise EshkolError("output", f"{target} is a folder", hint="name a file to write")
    if target.exists() and not target.is_file():
        raise EshkolError("output", f"{target} is a device or a pipe", hint="name a file to write")
    if os.path.lexists(target) and not force:
        raise _exists(target)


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
        raise _exists(target)


def _exists(target: Path) -> EshkolError:
    hint = "choose another name, or pass --force to replace it"
    return EshkolError("output", f"{target} already exists", hint=hint)


def _check_place(target: Path) -> None:
    """Only a trial shows that a place can be written."""
    with _workspace(target) as workspace:
        (workspace / _NEW / target.name).touch()


@contextmanager
def new_file(target: Path, *, force: bool) -> Iterator[Path]:
    """Yield a path to write. It becomes `target`, and files written beside it go along."""
    check_file(target, force=force)
    with _workspace(target) as workspace:
        draft = workspace / _NEW / target.name
        yield draft
        drafts = [*(path for path in draft.parent.iterdir() if path != draft), draft]
        targets = [target.with_name(path.name) for path in drafts]
        for each in targets[:-1]:
            check_file(each, force=force)
        for path, each in zip(drafts, targets, strict=True):
            with suppress(OSError):  # A private file stays private.
                shutil.copymode(each, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        if not force:
            for path, each in zip(drafts, targets, strict=True):
                if not disk.took_free_name(path, each):
                    raise _exists(each)
        elif len(drafts) == 1:
            disk.flush(draft)
            draft.replace(target)
        else:
            disk.flush(*drafts)
            _replace_in_steps(drafts, targets, workspace)


@contextmanager
def new_folder(
    target: Path, *, force: bool, replaceable: Callable[[Path], bool], kind: str = _MODEL_FOLDER
) -> Iterator[Path]:
    """Yield an empty folder to fill, which then becomes `target`."""
    check_folder(target, force=force, replaceable=replaceable, kind=kind)
    place = target.resolve()
    with _workspace(place) as workspace, _staying_in(place):
        (draft := workspace / _NEW / place.name).mkdir()
        yield draft
        place.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.rename(place)  # This replaces nothing but an empty folder.
        except OSError:
            if not place.exists():
                raise
            # Another run may have written it since this one began.
            check_folder(target, force=force, replaceable=replaceable, kind=kind)
            disk.flush(*draft.rglob("*"), draft)
            if not disk.exchanged(draft, place):
                _replace_in_steps([draft], [place], workspace)


@contextmanager
def _staying_in(place: Path) -> Iterator[None]:
    """A process that works in a folder which is replaced would be left in the old one."""
    here = None
    with suppress(FileNotFoundError):
        here = Path.cwd()
    yield
    if here and here.is_relative_to(place):
        os.chdir(here if here.is_dir() else place)


def _replace_in_steps(drafts: Sequence[Path], targets: Sequence[Path], workspace: Path) -> None:
    """The last target leaves first and comes last, so it is never seen beside another's parts."""
    (old := workspace / _OLD).mkdir()
    moves = [(each, old / each.name) for each in reversed(targets) if os.path.lexists(each)]
    moves += zip(drafts, targets, strict=True)
    done = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        old.rmdir()
        raise
    old.rename(workspace / "replaced")


@contextmanager
def _workspace(target: Path) -> Iterator[Path]:
    """Yield a scratch folder beside `target`, or beside its first folder that is missing."""
    try:
        folder = target.absolute().parent
        home = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
        workspace = Path(tempfile.mkdtemp(_SUFFIX, _PREFIX, home))
        try:
            with disk.locked(workspace):
                (workspace / _NEW).mkdir()
                _take_abandoned(home, workspace)
                yield workspace
        finally:
            if not (workspace / _OLD).exists():
                shutil.rmtree(workspace, ignore_errors=True)
    except OSError as error:
        raise EshkolError("output", f"cannot write {target}: {error.strerror or error}") from None


def _take_abandoned(home: Path, workspace: Path) -> None:
    """Remove what killed runs left, but for an old output that one had set aside."""
    for other in home.glob(f"{_PREFIX}*{_SUFFIX}"):
        # A run fills its folder only once it has the lock.
        with suppress(OSError):
            if other != workspace and any(other.iterdir()):
                with disk.locked(other) as is_abandoned:
                    if is_abandoned and not (other / _OLD).exists():
                        shutil.rmtree(other.rename(workspace / other.name))
