"""Finding a model's reference, and reading it in the model's own terms."""

from __future__ import annotations

import inspect
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port.files import identify
from eshkol_port.files.companions import companion
from eshkol_port.model.importing import may_hold_code
from eshkol_port.model.inputs import Input, flattened, gathered
from eshkol_port.model.model import Model, load
from eshkol_port.protocols import Reference
from eshkol_port.verification import python_files
from eshkol_port.verification.other_model import OtherModel

Arrays = Mapping[str, np.ndarray]


def find(model: Model, against: Any, name: str | None, allow: Collection[str] = ()) -> Reference:
    """`against` is a path or an object, and None for the original. `name` chooses its reader."""
    plugins = registry.installed()
    if against is None:
        against = _original(model)
        _require_data(model, against, name, allow)
        return of_file(model, against, name)
    if isinstance(against, str | os.PathLike):
        if Path(against).is_dir():
            return OtherModel(load(against, allow=allow), str(against))
        if not python_files.is_named_by(against):
            with jax.enable_x64(True):
                return _reader(Path(against), name)(Path(against))
        against = python_files.load(against)
    if isinstance(against, Model):
        return OtherModel(against, "another model")
    taker = plugins.find("reference", name) if name else plugins.for_object("reference", against)
    if taker is None:
        message = f"no reference takes an object of the type {type(against).__name__}"
        hint = "give a file, a model folder, a PyTorch or Flax module, or a function"
        raise EshkolError("reference", message, hint=hint)
    return taker.load()(against)


def _require_data(model: Model, path: Path, name: str | None, allow: Collection[str]) -> None:
    """A folder may name any file as its original, but must not cause code to run."""
    plugins = registry.installed()
    importer = identify.importer_for(path, plugins)
    reader = plugins.find("reference", name) if name else identify.reference_for(path, plugins)
    if not name and reader.name != importer.name:
        message = f"the original {path} is no file that was imported, but one for {reader.name}"
        raise EshkolError("not-allowed", message, hint=f"if you trust it, pass --against {path}")
    granted = allow.replace(",", " ").split() if isinstance(allow, str) else allow
    if may_hold_code(reader) and "python" not in (*granted, *model._allow):
        raise EshkolError(
            "not-allowed",
            f"opening the original {path} can run Python code",
            hint=f"if you trust it, pass --against {path}, or --allow python",
        )


def of_file(model: Model, path: Path, name: str | None = None) -> Reference:
    """Return the reference for a file, read with the options that the model was imported with."""
    make, original = _reader(path, name), model._provenance.original
    taken = inspect.signature(make).parameters.keys() & (original.options if original else ())
    with jax.enable_x64(True):
        return make(path, **dict.fromkeys(taken, True))


def _reader(path: Path, name: str | None) -> Any:
    plugins = registry.installed()
    identify.head_of(path)
    return (
        plugins.find("reference", name) if name else identify.reference_for(path, plugins)
    ).load()


def _original(model: Model) -> Path:
    original = model._provenance.original
    if original is None or original.path is None:
        raise EshkolError(
            "no-reference", "this model records no original", hint=identify.AGAINST_HINT
        )
    for name, digest in {original.path.name: original.sha256, **original.data_sha256}.items():
        if not os.path.isfile(path := original.path.parent / name):
            message = f"the original is no longer at {path}"
            raise EshkolError("reference", message, hint=identify.AGAINST_HINT)
        companion(original.path, name, "some of its data")
        if identify.sha256(path) != digest:
            message = f"{path} is not the file that was imported: its SHA-256 differs"
            hint = f"to use it anyway, pass --against {original.path}"
            raise EshkolError("reference", message, hint=hint)
    return original.path


class Counterpart:
    """A reference, with a default for each member that it may lack.

    It takes and gives plain arrays, also for those of the model's `inputs` that are lists.
    """

    def __init__(self, reference: Reference, inputs: Sequence[Input] = ()) -> None:
        self._gathered = partial(gathered, inputs)
        self._reference: Any = reference
        self.name = reference.name
        self.is_informal: bool = getattr(reference, "is_informal", False)
        self.has_intermediates = hasattr(reference, "intermediates")
        self.cotangents: Arrays | None = getattr(reference, "cotangents", None)
        self.shapes: Mapping[str, Any] = getattr(reference, "input_shapes", {})
        self.notes = list(getattr(reference, "notes", ()))
        self._renamed: dict[str, str] = {}

    def __call__(self, inputs: Arrays) -> dict[str, np.ndarray]:
        outputs = self._reference(self._gathered(inputs))
        arrays = outputs if self.is_informal else flattened(outputs)
        return {name: np.asarray(array) for name, array in arrays.items()}

    def _optional(self, method: str, *arguments: Any) -> Any:
        return getattr(self._reference, method, lambda *_: {})(*arguments)

    def recorded_inputs(self, names: list[str]) -> Arrays:
        return self._optional("recorded_inputs", names)

    @cached_property
    def weights(self) -> Arrays:
        return {name: np.asarray(array) for name, array in self._optional("weights").items()}

    def intermediates(self, inputs: Arrays) -> Arrays:
        return {**self._optional("intermediates", self._gathered(inputs)), **self(inputs)}

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        theirs = {self._renamed.get(name, name): array for name, array in cotangents.items()}
        return {n: np.asarray(x) for n, x in self._optional("gradients", inputs, theirs).items()}

    def float_types(self, output: str, array: np.ndarray) -> Iterable[dtypes.DType]:
        """Return the float types that an output is computed in."""
        if declared := getattr(self._reference, "float_types", None):
            return [array.dtype, *declared.get(output, ())]
        return [array.dtype]

    def as_outputs(self, theirs: Arrays, names: Collection[str]) -> Arrays:
        """Return those of an informal reference's results that stand for the outputs `names`."""
        if not self.is_informal or not names:
            return theirs
        if theirs.keys().isdisjoint(names):
            if not self._renamed and len(theirs) > 1:
                pairs = (f"{ours} is {other}" for ours, other in zip(names, theirs, strict=False))
                self.notes.append(f"outputs are paired by their order: {listing(pairs)}")
            self._renamed = dict(zip(names, theirs, strict=False))
        return {n: theirs[own] for n in names if (own := self._renamed.get(n, n)) in theirs}
