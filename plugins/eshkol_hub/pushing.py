"""A port and its card, to the hub in one commit."""

from __future__ import annotations

import tempfile
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub

from eshkol_hub import addresses
from eshkol_hub.card import generate_model_card, is_generated
from eshkol_hub.failures import LOG_IN, explained
from eshkol_hub.publishing import published, refuse_own_paths
from eshkol_lang.errors import EshkolError, listing
from eshkol_port._arguments import require
from eshkol_port.model import folder
from eshkol_port.model.model import Model, require_model, warn
from eshkol_port.model.port import SOURCE_FILE

README = "README.md"


@dataclass(frozen=True)
class Pushed:
    url: str
    commit: str
    private: bool
    files: list[str]
    notes: list[str]


def push_to_hub(
    model: Model, *, repo: str, private: bool = False, readme: str | None = None
) -> str:
    """Upload a model to `repo`, which is made if need be, and return the address of the commit.

    `readme` is the text of its card. Without it, one is generated, unless the repository has a
    README that someone wrote. With `private`, a repository that is public is refused.
    """
    pushed = push(model, repo, private, readme)
    warn(pushed.notes)
    return pushed.url


def push(model: Model, repo: str, private: bool, readme: str | None) -> Pushed:
    require_model(model)
    addresses.require_repository(repo)
    require(isinstance(private, bool), "private", "true or false", private)
    require(readme is None or isinstance(readme, str), "the readme", "the text of a card", readme)
    if readme is not None:
        _check_readme(readme)
    port, notes = published(model)
    card = generate_model_card(Model(port), repo=repo) if readme is None else readme
    with tempfile.TemporaryDirectory() as scratch, explained(repo):
        if hub.get_token() is None:
            raise EshkolError("hub", f"pushing to {repo} needs a token", hint=LOG_IN)
        folder.fill_folder(port, draft := Path(scratch), draft)
        before, api = _repository(repo, private), hub.HfApi()
        files: dict[str, Path | bytes] = {
            x: draft / x for x in (*folder.MODEL_FILES, *port.sources)
        }
        is_written = _has_written_readme(before, card)
        if is_written and readme is None:
            notes.append(f"kept the {README} of {repo}; to replace it, give a readme")
        else:
            files[README] = card.encode()
            notes += [f"replaced the {README} of {repo}, which {before.sha} still has"] * is_written
        commit = _commit(api, repo, files, before.sha)
        # The hub passes over what the repository's .gitignore matches.
        if lost := files.keys() - _files(api.model_info(repo, revision=commit.oid)):
            message = f"the hub did not keep {listing(sorted(lost))} in {repo}"
            raise EshkolError("hub", message, hint="check the repository's .gitignore")
    return Pushed(commit.commit_url, commit.oid, bool(before.private), sorted(files), notes)


def _check_readme(readme: str) -> None:
    if readme.lower().endswith(".md") and len(readme.split()) == 1:
        message = f"the readme must be the text of a card, and {readme} looks like a file's name"
        raise EshkolError("usage", message, hint="read the file, and give its text")
    refuse_own_paths("the readme", readme)


def _repository(repo: str, private: bool) -> hub.ModelInfo:
    """Making a repository that exists changes nothing, not even whether it is private."""
    api = hub.HfApi()
    api.create_repo(repo, private=private or None, exist_ok=True)
    found = api.model_info(repo)
    if private and not found.private:
        hint = "make it private in its settings, or name another; nothing was uploaded"
        raise EshkolError("hub", f"{repo} is public, and the push was to be private", hint=hint)
    if (clashes := _files(found) & {*folder.MODEL_FILES}) and SOURCE_FILE not in clashes:
        message = f"{repo} has a {listing(sorted(clashes))} that is not part of a port"
        raise EshkolError("hub", message, hint="name another repository")
    return found


def _files(repository: hub.ModelInfo) -> set[str]:
    return {each.rfilename for each in repository.siblings or ()}


def _has_written_readme(repository: hub.ModelInfo, card: str) -> bool:
    if README not in _files(repository):
        return False
    path = Path(hub.hf_hub_download(repository.id, README, revision=repository.sha))
    text = path.read_bytes().decode(errors="replace")
    return text != card and not is_generated(text)


def _commit(
    api: hub.HfApi, repo: str, files: dict[str, Path | bytes], parent: str | None
) -> hub.CommitInfo:
    """With a `parent`, the hub refuses the commit if the repository has changed since."""
    additions = [hub.CommitOperationAdd(name, content) for name, content in files.items()]
    try:
        return api.create_commit(
            repo, additions, commit_message="Upload a model in Eshkol", parent_commit=parent
        )
    except (ValueError, RuntimeError) as error:  # A card's metadata, or a failed upload.
        raise EshkolError("hub", f"nothing was pushed to {repo}: {error}") from None
