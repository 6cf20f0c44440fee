"""What an exporter is given, and how one is found."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.graph import Graph
from eshkol_port.files import output
from eshkol_port.files.keeping import keep_others
from eshkol_port.model.port import Outside, Provenance
from eshkol_port.protocols import FolderExporter
from eshkol_port.registry import Plugins


@dataclass(frozen=True)
class Export:
    """A model on its way out. `record` evaluates its source with free sizes."""

    weights: Mapping[str, Any]
    provenance: Provenance
    record: Callable[[], Graph]
    opset: int | None = None

    def outside(self, path: str) -> tuple[Outside, np.ndarray]:
        """Return how the original knew a weight, and the weight with the original's axes."""
        outside = self.provenance.outside(path)
        array = np.asarray(self.weights[path])
        if outside.axes is None:
            return outside, array
        if sorted(outside.axes) != list(range(array.ndim)):
            raise EshkolError("weights", f"the axes recorded for {path} do not fit its shape")
        return outside, array.transpose(np.argsort(outside.axes))

    def in_order(self) -> list[tuple[str, np.ndarray]]:
        """Return each weight's outside name and array, in the original's order if that is known."""
        paths = dict.fromkeys(
            p for p in (*self.provenance.weights, *self.weights) if p in self.weights
        )
        return [(outside.name, array) for outside, array in map(self.outside, paths)]

    def refuse_opset(self, format_name: str) -> None:
        if self.opset is not None:
            raise EshkolError("usage", f"{format_name} has no opset", hint="leave out --opset")

    def outside_weights(self) -> dict[str, np.ndarray]:
        """Return every weight under the name, and with the axes, that it had in the original."""
        found: dict[str, np.ndarray] = {}
        for name, array in self.in_order():
            if name in found:
                message = f"two weights would be exported as {name}"
                hint = "rename one that the source added; or write .eskm, whose names may repeat"
                raise EshkolError("weights", message, hint=hint)
            found[name] = array
        return found


def portable_exporter(plugins: Plugins) -> FolderExporter:
    return plugins.find("folder exporter", "portable").load()()


@contextmanager
def exported_folder(
    exporter: FolderExporter, export: Export, target: Path, *, force: bool
) -> Iterator[Path]:
    """Yield the written folder, which then becomes `target`. The user's other files are kept."""
    with output.new_folder(
        target, force=force, replaceable=exporter.recognises, kind=exporter.description
    ) as draft:
        exporter.write(export, draft)
        yield draft
        keep_others(target, draft, [path.name for path in draft.iterdir()])
