"""One commit of a repository: on the hub, or else as much of it as the cache holds."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import CacheNotFound

from eshkol_hub.addresses import Address, is_inside
from eshkol_hub.failures import Unreachable, explained
from eshkol_lang.errors import EshkolError

_PATIENCE_SECONDS = 30


@dataclass(frozen=True)
class Snapshot:
    """If there was an `outage`, `files` are only those in the cache."""

    address: Address
    commit: str
    files: list[str]
    outage: Unreachable | None = None

    def first(self, file: str) -> Path:
        """Download by the revision's name: only then does the cache learn what commit that is."""
        path = self._download(file, self.address.revision)
        if path.parents[file.count("/")].name != self.commit:
            message = f"{self.address.repository} changed while it was being read"
            raise EshkolError("hub", message, hint="try again")
        return path

    def get(self, file: str) -> Path:
        return self._download(file, self.commit)

    def gathered(self, files: list[str]) -> Path:
        """Return a folder that really holds `files`. The cache links each to a blob elsewhere."""
        with explained(repository := self.address.repository):
            home = hub.cached_assets_path(
                "eshkol-port", repository, self.commit, assets_dir=constants.HF_ASSETS_CACHE
            )
        for file in files:
            # Only the client knows whether a copy was finished.
            if not (self.outage and (home / file).is_file()):
                self._download(file, self.commit, home)
        return home

    def _download(self, file: str, revision: str | None, home: Path | None = None) -> Path:
        if self.outage and file not in self.files:
            raise self.outage
        with explained(repository := self.address.repository, self.address.revision):
            is_local = self.outage is not None
            return Path(
                hub.hf_hub_download(
                    repository, file, revision=revision, local_dir=home, local_files_only=is_local
                )
            )


def snapshot_of(address: Address) -> Snapshot:
    try:
        with explained(address.repository, address.revision):
            found = hub.HfApi().model_info(
                address.repository, revision=address.revision, timeout=_PATIENCE_SECONDS
            )
    except Unreachable as outage:
        return _cached(address, outage)
    files = sorted(filter(is_inside, (each.rfilename for each in found.siblings or ())))
    return Snapshot(address, str(found.sha), files)


def _cached(address: Address, outage: Unreachable) -> Snapshot:
    try:
        repositories = hub.scan_cache_dir(constants.HF_HUB_CACHE).repos
    except (CacheNotFound, OSError, ValueError):
        raise outage from None
    for repository in repositories:
        is_wanted = (repository.repo_type, repository.repo_id) == ("model", address.repository)
        for each in repository.revisions if is_wanted else ():
            if (address.revision or "main") in (each.commit_hash, *each.refs):
                paths = (file.file_path.relative_to(each.snapshot_path) for file in each.files)
                return Snapshot(
                    address, each.commit_hash, sorted(map(Path.as_posix, paths)), outage
                )
    raise outage
