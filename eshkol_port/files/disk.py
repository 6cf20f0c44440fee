"""What outputs need of the operating system: locks, flushing, and renames that lose nothing."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_FROM_HERE, _EXCHANGE = -100, 2  # Linux's AT_FDCWD; its RENAME_EXCHANGE, and macOS's RENAME_SWAP.


@contextmanager
def locked(folder: Path) -> Iterator[bool | None]:
    """Yield whether this process got the lock, or None where the file system has no locks."""
    if os.name != "posix":
        yield None
        return
    import fcntl

    with _opened(folder) as descriptor:
        is_ours: bool | None = True
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            is_ours = False if isinstance(error, BlockingIOError) else None
        yield is_ours


def flush(*paths: Path) -> None:
    """Return once these files and folders would outlast a power cut."""
    for path in paths if os.name == "posix" else ():
        if not path.is_symlink():
            with _opened(path) as descriptor:
                os.fsync(descriptor)


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def exchanged(first: Path, second: Path) -> bool:
    """Swap two folders in one step, and return whether the file system could."""
    if os.name != "posix":
        return False
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renameat2"):
        return bool(libc.renameat2(_FROM_HERE, a, _FROM_HERE, b, _EXCHANGE) == 0)
    return hasattr(libc, "renamex_np") and libc.renamex_np(a, b, _EXCHANGE) == 0


def took_free_name(file: Path, target: Path) -> bool:
    """Move `file` to `target`, unless something is there, however new."""
    with suppress(OSError):
        os.link(file, target)
        file.unlink()
        return True
    if is_free := not os.path.lexists(target):  # Some file systems have no links.
        file.rename(target)
    return is_free
