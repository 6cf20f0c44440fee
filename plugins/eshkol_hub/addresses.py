"""`hf://owner/name[@revision][/file]`, and what a port records of one."""

from __future__ import annotations

import re
from dataclasses import dataclass
from urllib.parse import unquote

from huggingface_hub.utils import HFValidationError, validate_repo_id

from eshkol_lang.errors import EshkolError
from eshkol_port._arguments import require

SCHEME = "hf://"
REPOSITORY_KEY, FILE_KEY, COMMIT_KEY = (f"eshkol.hub.{x}" for x in ("repository", "file", "commit"))

_ADDRESS = re.compile(
    r"(?:models/(?=[^/@]+/[^/@]))?(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/pr/\d+|refs/convert/[\w.-]+|[^/]+))?(?:/(?P<file>.+))?"
)
_NOT_MODELS = "datasets/", "spaces/", "buckets/"


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None = None
    file: str | None = None


def parse(text: str) -> Address:
    rest = text.removeprefix(SCHEME).rstrip("/")
    if rest.startswith(_NOT_MODELS):
        raise EshkolError("hub", f"{text} is not the repository of a model")
    parts = _ADDRESS.fullmatch(rest) if rest.isprintable() else None
    revision = parts and parts["revision"] and unquote(parts["revision"])
    paths = filter(None, [revision, parts and parts["file"]])
    if not parts or not is_repository(parts["repository"]) or not all(map(is_inside, paths)):
        hint = f"write {SCHEME}owner/name, and then perhaps @revision and /file"
        raise EshkolError("hub", f"{text} is not an address on the hub", hint=hint)
    return Address(parts["repository"], revision, parts["file"])


def is_repository(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return "/" in name


def is_inside(path: str) -> bool:
    """Return whether a relative path stays in its repository, on any system."""
    return not re.search(r"[\\:]", path) and {"", ".", ".."}.isdisjoint(path.split("/"))


def require_repository(name: object) -> None:
    is_valid = isinstance(name, str) and is_repository(name)
    require(is_valid, "the repository", "written owner/name", name)
