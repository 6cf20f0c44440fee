"""Checking an exported file against the model that it was written from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_port import registry
from eshkol_port.files import output
from eshkol_port.model.export import exported_folder, portable_exporter
from eshkol_port.model.importing import import_model
from eshkol_port.model.model import Model
from eshkol_port.verification import references
from eshkol_port.verification.report import Check, Report
from eshkol_port.verification.run import Options, compare


def export_verified(
    model: Model, path: Path, opset: int | None, force: bool, inputs: Mapping[str, Any] | None
) -> Report:
    """Write `path` only if what was written passes."""
    try:
        with output.new_file(path, force=force) as draft:
            model.export(draft, opset=opset)
            if not (report := _check(model, draft, inputs)).passed:
                raise _Failed
    except _Failed:
        pass
    return report


def export_portable_verified(
    model: Model, path: Path, opset: int | None, force: bool, inputs: Mapping[str, Any] | None
) -> Report:
    """Write the folder `path` only if the source in it computes what the model does."""
    exporter, export = portable_exporter(registry.installed()), model._as_export(opset)
    with suppress(_Failed), exported_folder(exporter, export, path, force=force) as draft:
        report = compare(model, exporter.reference(export, draft), Options(inputs))
        if not report.passed:
            raise _Failed
    return report


class _Failed(Exception):
    pass


def _check(model: Model, path: Path, inputs: Mapping[str, Any] | None) -> Report:
    try:
        reference = references.of_file(model, path)
    except EshkolError as error:
        if error.code != "no-reference":
            raise
        return Report(f"{path.name}, read back", tuple(_weights(model, import_model(path))))
    return compare(model, reference, Options(inputs))


def _weights(model: Model, back: Model) -> Iterator[Check]:
    """A format may lose the names or the order, but not both."""
    ours, theirs = (m._as_export().in_order() for m in (model, back))
    by_name = dict(theirs)
    is_named = len(by_name) == len(theirs) and by_name.keys() == dict(ours).keys()
    for position, (name, array) in enumerate(ours):
        found = by_name[name] if is_named else theirs[position][1] if theirs[position:] else None
        is_same = found is not None and np.array_equal(
            array.astype(found.dtype), found, equal_nan=True
        )
        yield Check("value", name, "", "pass" if is_same else "fail", 0.0 if is_same else None, 0.0)
