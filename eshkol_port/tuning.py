"""`tune`: the settings for speed that belong to a whole process.

It imports no JAX, so that a command can call it before it knows whether it will compute.
"""

from __future__ import annotations

import os
import sys
import warnings
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from eshkol_lang.tuning import allocator
from eshkol_port._arguments import require

_CACHE_BYTES = 2**30
_SECONDS_WORTH_CACHING = 0.1
_ZSTANDARD = bytes.fromhex("28b52ffd")  # JAX prefers this format to zlib, where it is installed.


def tune(*, device: str | None = None) -> None:
    """Set this process up as the command line does. Call it before anything is computed.

    Freed memory is kept for the next step, compiled code is kept on the disk, and float32 products
    stay float32 on a GPU. `device` is where models then run: "cpu", "cuda" or "cuda:1".
    """
    allocator.keep_freed_memory()
    if not _setting("jax_default_matmul_precision"):
        _configure("jax_default_matmul_precision", "highest")
    # JAX would take three quarters of a GPU, which a reference has to share.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if not _setting("jax_compilation_cache_dir") and (folder := _cache_folder()):
        _configure("jax_compilation_cache_dir", str(folder))
        _configure("jax_persistent_cache_min_compile_time_secs", _SECONDS_WORTH_CACHING)
        # A damaged entry, or a full disk, only means compiling again.
        warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    use_device(device)


def use_device(name: str | None) -> None:
    if name is None:
        return
    require(isinstance(name, str), "the device", 'a name such as "cpu" or "cuda"', name)
    import jax

    from eshkol_lang.library import devices

    jax.config.update("jax_default_device", devices.named(name))


def _setting(name: str) -> Any:
    jax = sys.modules.get("jax")
    return getattr(jax.config, name) if jax else os.environ.get(name.upper())


def _configure(name: str, value: Any) -> None:
    """JAX reads the environment when it is imported, and what stands there is the user's choice."""
    if "jax" not in sys.modules:
        os.environ.setdefault(name.upper(), str(value))
    elif name.upper() not in os.environ:
        sys.modules["jax"].config.update(name, value)


def _cache_folder() -> Path | None:
    """Return it, cut down to size, unless it is turned off or cannot be written."""
    if (chosen := os.environ.get("ESHKOL_PORT_CACHE", "")).lower() in ("off", "0"):
        return None
    with suppress(OSError, RuntimeError):
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        folder = Path(chosen or caches / "eshkol-port").expanduser().absolute() / "xla"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds code that will be run.
        if os.access(folder, os.W_OK):
            _tidy(folder)
            return folder
    return None


def _tidy(folder: Path) -> None:
    """Drop the oldest entries, and damaged ones. Another process may be doing the same."""
    stamp, entries, room = folder / "checked", [], _CACHE_BYTES
    checked = stamp.stat().st_mtime if stamp.exists() else 0
    stamp.touch()
    for entry in folder.glob("*-cache"):
        with suppress(FileNotFoundError):
            status = entry.stat()
            if status.st_mtime >= checked and _is_damaged(entry.read_bytes()):
                entry.unlink()
            else:
                entries.append((status.st_mtime, status.st_size, entry))
    for _, size, entry in sorted(entries, reverse=True):
        if (room := room - size) < 0:
            entry.unlink(missing_ok=True)


def _is_damaged(entry: bytes) -> bool:
    """JAX writes an entry in place, and never replaces one that a kill or a full disk cut short."""
    if entry.startswith(_ZSTANDARD):
        return False
    try:
        zlib.decompress(entry)
    except zlib.error:
        return True
    return False
