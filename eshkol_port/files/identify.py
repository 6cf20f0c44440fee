"""What a file is, judged by its first bytes, and what to say when it is not what was wanted."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path

from eshkol_lang.errors import EshkolError, listing
from eshkol_port.registry import Entry, Plugins

_LFS_POINTER = b"version https://git-lfs"
AGAINST_HINT = "name a reference with --against FILE"

_HEAD_LENGTH = 2**16
FROM_PYTORCH = "import the module as FILE.py:NAME, or save it with torch.export.save"
_AGAIN, _CONVERT = "download or save it again", "convert it to ONNX with its own framework"
_WEB_PAGE = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)"
_ZIP = rb"PK\x03\x04"
_NPZ, _SAFETENSORS = _ZIP + rb".{0,500}?\.npy", rb'.{4}\0{4}\{["}]'
# These are no impostors to a reader that is meant for their suffix.
_SUFFIXES = {_NPZ: ".npz", _ZIP: ".pt2", _SAFETENSORS: ".safetensors"}

# First bytes, what they show the file to be, and what to do about it.
_IMPOSTORS = [
    (rb"\Z", "is empty", _AGAIN),
    (
        _LFS_POINTER,
        "is a Git LFS pointer, and not the file that it points to",
        "run git lfs pull, or download the file itself",
    ),
    (_WEB_PAGE, "is a web page", "download the file itself, and not the page that shows it"),
    (rb'\s*\{\s*"(error|message|detail)"\s*:[^\n]*\n?\Z', "is a server's error message", _AGAIN),
    (rb"\0{64}", "starts with nothing but zeros, as an unfinished download does", _AGAIN),
    (_NPZ, "is a NumPy .npz archive", "name the model here, not its data"),
    (_ZIP, "is a zip archive, perhaps a PyTorch checkpoint", f"unpack it, or {FROM_PYTORCH}"),
    (rb"\x80[\x02-\x05]", "is a Python pickle, which is never opened", FROM_PYTORCH),
    (rb"\x1f\x8b", "is compressed with gzip", "unpack it first"),
    (rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "is compressed", "unpack it first"),
    (rb".{257}ustar(\x0000|  \0)", "is a tar archive", "unpack it first"),
    (rb"\x93NUMPY", "is a NumPy array", "name the model here, not its data"),
    (
        rb"GGUF.\0",
        "is a GGUF file, which holds weights but no computation",
        "import an ONNX export",
    ),
    (rb"\x89HDF", "is an HDF5 file, perhaps of Keras", _CONVERT),
    (rb".{3}\0TFL3", "is a TensorFlow Lite model", _CONVERT),
    (
        rb"\s*(<\s*)?ir_version\s*:|\s*\{\s*.ir_?[vV]ersion",
        "is ONNX written as text",
        "read it with onnx.load, and save it as a .onnx file with onnx.save",
    ),
    (
        rb".{3}\0ORTM",
        "is in ONNX Runtime's ORT format",
        "import the .onnx file that it was converted from",
    ),
    (
        _SAFETENSORS,
        "is a safetensors file, which holds weights but no computation",
        "import the model's .onnx file; or, for the weights alone, pass --from weights",
    ),
]


def head_of(path: Path) -> bytes:
    """Return the first bytes of a file, or say why there are none."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            message = f"{path} is a pipe or a device, and not a file"
            raise EshkolError("file", message, hint="save its content in a file first")
        with path.open("rb") as file:
            return file.read(_HEAD_LENGTH)
    except FileNotFoundError:
        raise EshkolError("file", f"there is no file {path}", hint="check the path") from None
    except IsADirectoryError:
        raise EshkolError("file", f"{path} is a folder", hint="name the file inside it") from None
    except OSError as error:
        raise EshkolError("file", f"cannot read {path}: {error.strerror}") from None


def impostor(path: Path, head: bytes, welcome: Collection[str] = ()) -> EshkolError | None:
    """Return the error for a file that is something people often mistake for a model."""
    for pattern, verdict, hint in _IMPOSTORS:
        if re.match(pattern, head, re.DOTALL):
            error = EshkolError("file", f"{path} {verdict}", hint=hint)
            return None if _SUFFIXES.get(pattern) in welcome else error
    return None


def require_data(path: Path) -> None:
    """Refuse what a failed download leaves in place of raw bytes, which have no mark to check."""
    head = head_of(path)
    for pattern, verdict, hint in _IMPOSTORS:
        if pattern in (_LFS_POINTER, _WEB_PAGE) and re.match(pattern, head):
            raise EshkolError("file", f"{path} {verdict}", hint=hint)


def importer_for(path: Path, plugins: Plugins, name: str | None = None) -> Entry:
    """Return the importer called `name`, or else the one that reads this file."""
    named = plugins.find("importer", name) if name else None
    return _reader(path, plugins, ["importer"], named)


def reference_for(path: Path, plugins: Plugins) -> Entry:
    """Return the reference that claims this file, or else that of its importer."""
    found = _reader(path, plugins, ["reference", "importer"], None)
    if all(entry.name != found.name for entry in plugins.all("reference")):
        message = f"{path} is in the format {found.name}, which has no computation to compare with"
        raise EshkolError("no-reference", message, hint=AGAINST_HINT)
    return plugins.find("reference", found.name)


def only_weights(path: Path) -> EshkolError:
    """Return the error for a file that cannot be a reference."""
    message = f"{path} holds only weights, so it has no computation to compare with"
    return EshkolError("no-reference", message, hint=AGAINST_HINT)


def _reader(path: Path, plugins: Plugins, kinds: list[str], named: Entry | None) -> Entry:
    head = head_of(path)
    readers = [entry for kind in kinds for entry in plugins.all(kind)]
    claims = chain(
        (plugins.for_file(kind, path, head) for kind in kinds),
        (plugins.for_suffix(kind, path.suffix) for kind in kinds),
    )
    chosen = named or next(filter(None, claims), None)
    is_recognised = any(entry.recognises and entry.recognises(head) for entry in readers)
    # A third party's format may well be a zip archive or compressed, under a suffix of its own.
    is_a_file = head and not head.startswith(_LFS_POINTER)
    if chosen and is_a_file and not plugins.is_built_in(chosen.plugin):
        return chosen
    if not is_recognised and (error := impostor(path, head, chosen.suffixes if chosen else ())):
        raise error
    if chosen:
        return chosen
    known = listing(dict.fromkeys(entry.name for entry in readers))
    raise EshkolError(
        "file",
        f"{path} is not a model in a known format ({known})",
        hint=plugins.hint("if it is one, name its format with --from"),
    )


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
