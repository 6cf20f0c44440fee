"""What a file is, judged by its first bytes, and what to say when it is not what was wanted."""

from __future__ import annotations

import hashlib
import re
from pathlib import Path

from eshkol_lang.errors import EshkolError, listing
from eshkol_port.registry import Entry, Plugins

_HEAD_LENGTH = 512
_TO_ONNX = "export the model with torch.onnx.export, and import that"

# First bytes, what they show the file to be, and what to do about it.
_IMPOSTORS = [
    (rb"\Z", "is empty", "download or save it again"),
    (
        rb"version https://git-lfs",
        "is a Git LFS pointer, and not the file that it points to",
        "run git lfs pull, or download the file itself",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)",
        "is a web page",
        "download the file itself, and not the page that shows it",
    ),
    (rb"PK\x03\x04.*?\.npy", "is a NumPy .npz archive", "name the model here, not its data"),
    (rb"PK\x03\x04", "is a zip archive, perhaps a PyTorch checkpoint", f"unpack it, or {_TO_ONNX}"),
    (rb"\x80[\x02-\x05]", "is a Python pickle, which is never opened", _TO_ONNX),
    (rb"\x1f\x8b", "is compressed with gzip", "unpack it first"),
    (
        rb".{4}ORTM",
        "is in ONNX Runtime's ORT format",
        "import the .onnx file that it was converted from",
    ),
    (
        rb'.{4}\0{4}\{"',
        "is a safetensors file, which holds weights but no computation",
        "import the model's .onnx file",
    ),
]


def head_of(path: Path) -> bytes:
    """Return the first bytes of a file, or say why there are none."""
    try:
        with path.open("rb") as file:
            return file.read(_HEAD_LENGTH)
    except FileNotFoundError:
        raise EshkolError("file", f"there is no file {path}", hint="check the path") from None
    except IsADirectoryError:
        raise EshkolError("file", f"{path} is a folder", hint="name the file inside it") from None
    except OSError as error:
        raise EshkolError("file", f"cannot read {path}: {error.strerror}") from None


def impostor(path: Path, head: bytes) -> EshkolError | None:
    """Return the error for a file that is something people often mistake for a model."""
    for pattern, verdict, hint in _IMPOSTORS:
        if re.match(pattern, head, re.DOTALL):
            return EshkolError("file", f"{path} {verdict}", hint=hint)
    return None


def importer_for(path: Path, plugins: Plugins, name: str | None = None) -> Entry:
    """Return the importer called `name`, or else the one that reads this file."""
    head, importers = head_of(path), plugins.all("importer")
    by_content = [entry.name for entry in importers if entry.recognises and entry.recognises(head)]
    if not by_content and (error := impostor(path, head)):
        raise error
    by_suffix = [entry.name for entry in importers if path.suffix.lower() in entry.suffixes]
    if chosen := name or next(iter(by_content + by_suffix), None):
        return plugins.find("importer", chosen)
    raise EshkolError(
        "file",
        f"{path} is not a model in a known format ({listing(e.name for e in importers)})",
        hint="if it is one, name its format with --from",
    )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
