"""What of a model may leave this machine: its own files, without any path."""

from __future__ import annotations

import re
from dataclasses import replace
from pathlib import Path

from eshkol_lang.errors import EshkolError, Source, listing
from eshkol_port import registry
from eshkol_port.model.model import Model
from eshkol_port.model.port import SOURCE_FILE, Port
from eshkol_port.model.program import Sources

_ABSOLUTE = re.compile(r"(?:(?<![\w:/.~-])|(?<=file://))(/[\w.-]+)/|\b[A-Za-z]:\\")


def published(model: Model) -> tuple[Port, list[str]]:
    """Return the port to upload, and notes on what was left out of it."""
    port = model._port()
    sources, provenance = _required_sources(port, model._home), port.provenance
    for name, text in sources.items():
        refuse_own_paths(name, text)
    local = [key for key, text in provenance.metadata.items() if _has_path(f"{key} {text}")]
    provenance = replace(
        provenance,
        original=provenance.original and replace(provenance.original, path=None),
        metadata={key: text for key, text in provenance.metadata.items() if key not in local},
    )
    left_out = {
        "modules that the model does not require": sorted(port.sources.keys() - sources.keys()),
        "metadata that holds a path": local,
    }
    notes = [f"left out {what}: {listing(names)}" for what, names in left_out.items() if names]
    return Port(sources, port.weights, provenance), notes


def refuse_own_paths(name: str, text: str) -> None:
    """What a person wrote is not ours to edit."""
    folders = [re.escape(str(each)) for each in (Path.home(), Path.cwd()) if each != each.parent]
    own = re.compile(rf"(?<![\w.-])(?:{'|'.join(folders)})[/\\]")
    for number, line in enumerate(text.splitlines() if folders else (), 1):
        if found := own.search(line):
            message = f"line {number} of {name} would publish a path of this machine, {found[0]}"
            raise EshkolError("hub", message, hint="remove it, and push again")


def _has_path(text: str) -> bool:
    return any(not found[1] or Path(found[1][:200]).is_dir() for found in _ABSOLUTE.finditer(text))


class _Watched(Sources):
    """A folder may also hold a loss, a script, or the checkpoints of a run."""

    required: set[str]

    def _find(self, name: str, requirer: Source) -> Source | None:
        found = super()._find(name, requirer)
        self.required |= {path for path, source in self._sources.items() if source is found}
        return found


def _required_sources(port: Port, home: Path) -> dict[str, str]:
    watched = _Watched(port, home, registry.installed(), allow=())
    watched.required = {SOURCE_FILE}
    try:
        watched.interpreter.load(watched.main)
    except EshkolError as error:
        error.hint = "a model on the hub is loaded without --allow, so its source must do without"
        raise
    return {name: text for name, text in port.sources.items() if name in watched.required}
