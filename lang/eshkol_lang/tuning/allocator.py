"""glibc's allocator. With any other, these do nothing."""

from __future__ import annotations

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_SETTINGS = {
    "MALLOC_TRIM_THRESHOLD_": (_TRIM_THRESHOLD, -1),
    "MALLOC_MMAP_MAX_": (_MMAP_MAX, 0),
    "MALLOC_ARENA_MAX": (_ARENA_MAX, 1),  # The others take each large block from the system.
}
_GAP = 2**26
_changed: set[str] = set()


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """XLA frees its buffers after each call, and the system would clear them for the next."""
    for variable, (parameter, value) in _SETTINGS.items():
        if (library := _glibc()) and variable not in os.environ:
            library.mallopt(parameter, value)
            _changed.add(variable)


def release_freed_memory() -> None:
    """Hand back what compiling has left, in pieces too small for a step's buffers."""
    if _changed and (library := _glibc()):
        _leave_a_gap(library)
        library.malloc_trim(0)


def _leave_a_gap(library: ctypes.CDLL) -> None:
    """What is allocated during a step goes there, and not above the step's own large block.

    Fenced in, that block would be a few bytes short for the next step, which would take another.
    """
    library.malloc.restype = library.realloc.restype = ctypes.c_void_p
    gap, fence = (ctypes.c_void_p(library.malloc(ctypes.c_size_t(_GAP))) for _ in range(2))
    library.realloc(fence, ctypes.c_size_t(1))
    library.free(gap)
