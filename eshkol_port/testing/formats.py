"""The contracts of what fetches, reads and writes files, and of references."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port import registry
from eshkol_port.files import identify
from eshkol_port.model.checking import check_folder
from eshkol_port.model.importing import import_model
from eshkol_port.model.model import Model, StrPath, load
from eshkol_port.model.port import Port
from eshkol_port.protocols import Fetched
from eshkol_port.testing.contracts import are_close, contract, is_refused, require
from eshkol_port.testing.models import opened
from eshkol_port.verification.round_trip import export_verified
from eshkol_port.verification.run import Options, compare, verify

__tracebackhide__ = True

Arrays = Mapping[str, np.ndarray]


@contextmanager
def _scratch() -> Iterator[Path]:
    with TemporaryDirectory() as folder:
        yield Path(folder)


def check_importer(name: str, path: StrPath) -> Model:
    """Return the port of a sample file, having checked it, and damaged copies of the file.

    If the format has a reference, the port must match it.
    """
    path, plugins = Path(path), registry.installed()
    with contract("importer", name) as entry, _scratch() as scratch:
        is_claimed = path.suffix.lower() in entry.suffixes or (
            entry.recognises and entry.recognises.strictly(identify.head_of(path))
        )
        require(is_claimed, f"claims {path.name} neither by its suffix nor by its content")
        require(isinstance(port := entry.load()(path), Port), "must return a Port")
        model = import_model(path, format=name)
        model.save(scratch / "port")
        errors = check_folder(scratch / "port").of("error")
        require(not errors, f"writes source that check refuses:\n{listing(errors, 1)}")
        again = load(scratch / "port")._port()
        weights = {path: again.weights.get(path) for path in port.weights}
        is_same = again.sources == port.sources and are_close(weights, dict(port.weights), 0)
        require(is_same, "gives another port of the same file the next time")
        if any(each.name == name for each in plugins.all("reference")):
            report = verify(model, path, reference=name)
            require(report.passed, f"gives a port that does not match its reference\n{report}")
        content, damaged = path.read_bytes(), shutil.copy(path, scratch)
        for subject, length in {"a file cut short": len(content) // 2, "a stump": 5}.items():
            Path(damaged).write_bytes(content[:length])
            is_refused(partial(import_model, damaged, format=name), subject)
        Path(damaged).write_bytes(bytes(range(255, 0, -1)))
        is_strict = is_refused(partial(import_model, damaged, format=name), "a file of noise")
        require(is_strict, "takes a file of noise for a model")
    return model


def check_fetcher(
    scheme: str, address: str, *, missing: str, suffixes: Collection[str] = (".onnx",)
) -> Fetched:
    """Return what lies at `address`, having checked it, and that `missing` is refused."""
    with contract("fetcher", scheme) as entry:
        fetch = partial(entry.load(), suffixes=suffixes)
        require(isinstance(fetched := fetch(address), Fetched), "must return a Fetched")
        is_there = isinstance(fetched.path, Path) and fetched.path.exists()
        require(is_there, f"gives {fetched.path!r}, which is no Path that exists")
        texts = *fetched.metadata, *fetched.metadata.values(), *fetched.notes
        require(all(isinstance(x, str) for x in texts), "must give only text as metadata and notes")
        require(is_refused(partial(fetch, missing), missing), f"does not refuse {missing}")
    return fetched


def check_exporter(name: str, model: Model | StrPath) -> None:
    """Check that the file follows the model's weights, and reads back right if it can be read."""
    model, plugins = opened(model), registry.installed()
    with contract("exporter", name) as entry, _scratch() as scratch:
        require(entry.suffixes, "has no suffix, so nothing chooses it")
        written: list[dict[str, bytes]] = []
        for each in model, model.with_params(jax.tree.map(lambda x: 0.5 * x + 0.25, model.params)):
            (folder := scratch / str(len(written))).mkdir()
            entry.load()(each._as_export(), path := folder / f"model{entry.suffixes[0]}")
            require(path.is_file() and path.stat().st_size, "writes nothing")
            written.append({file.name: file.read_bytes() for file in folder.iterdir()})
        require(written[0] != written[1] or not model.params, "writes the same for other weights")
        try:
            identify.reference_for(path, plugins)
        except EshkolError as error:
            if error.code == "file":  # No plugin reads this format.
                return
        report = export_verified(model, scratch / path.name, None, False, None)
        require(report.passed, f"writes a file that does not read back as the model\n{report}")


def check_folder_exporter(name: str, model: Model | StrPath) -> None:
    """Check that it recognises only its own folders, and that what it writes matches the model."""
    model = opened(model)
    with contract("folder exporter", name) as entry, _scratch() as scratch:
        exporter, export = entry.load()(), model._as_export()
        require(isinstance(exporter.description, str), "needs a description")
        model.save(scratch / "port")
        is_greedy = exporter.recognises(scratch) or exporter.recognises(scratch / "port")
        require(not is_greedy, "recognises a folder of another's, which --force would replace")
        (folder := scratch / "export").mkdir()
        exporter.write(export, folder)
        require(exporter.recognises(folder), "does not recognise the folder that it wrote")
        report = compare(model, exporter.reference(export, folder), Options(None))
        require(report.passed, f"writes a folder that does not match the model\n{report}")


def check_reference(name: str, original: Any, inputs: Arrays) -> None:
    """Check the reference that is made of `original`, a path or an object, on `inputs`.

    If it gives gradients for the inputs, they must agree with its finite differences.
    """
    with contract("reference", name) as entry:
        reference = entry.load()(Path(original) if isinstance(original, str) else original)
        require(isinstance(getattr(reference, "name", None), str), "needs a name")
        inputs = {key: np.asarray(x) for key, x in inputs.items()}
        given = jax.tree.map(np.copy, inputs)
        outputs = _arrays(reference(given), "its outputs")
        require(outputs, "gives no output")
        require(are_close(given, inputs, 0), "changes its inputs")
        require(are_close(dict(reference(given)), outputs), "gives other outputs the next time")
        if hasattr(reference, "weights"):
            _arrays(reference.weights(), "its weights")
        if hasattr(reference, "intermediates"):
            _arrays(reference.intermediates(given), "its intermediate values")
        if hasattr(reference, "gradients") and not hasattr(reference, "recorded_inputs"):
            _check_gradients(reference, inputs, outputs)


def _arrays(found: Any, subject: str) -> dict[str, np.ndarray]:
    is_named = isinstance(found, Mapping) and all(isinstance(name, str) for name in found)
    are_arrays = is_named and all(hasattr(x, "dtype") for x in jax.tree.leaves(dict(found)))
    require(are_arrays, f"must give {subject} as arrays by name")
    return jax.tree.map(np.array, dict(found))


def _check_gradients(reference: Any, inputs: Arrays, outputs: Arrays) -> None:
    """The step and the tolerance suit float32, which may be all that a reference has."""
    random, step = np.random.default_rng(0), 1e-2
    floats = {name: y for name, y in outputs.items() if dtypes.is_float(y.dtype)}
    cotangents = {name: random.normal(size=y.shape).astype(y.dtype) for name, y in floats.items()}
    gradients = _arrays(reference.gradients(inputs, cotangents), "its gradients")

    def total(name: str, change: np.ndarray) -> float:
        found = reference({**inputs, name: (inputs[name] + change).astype(inputs[name].dtype)})
        return sum(float(np.sum(found[key] * x, dtype=float)) for key, x in cotangents.items())

    for name in gradients.keys() & inputs.keys():
        gradient = gradients[name]
        require(gradient.shape == inputs[name].shape, f"has a gradient of another shape for {name}")
        direction = random.normal(size=gradient.shape) / np.sqrt(gradient.size)
        slope = (total(name, step * direction) - total(name, -step * direction)) / (2 * step)
        terms = gradient * direction
        is_near = abs(slope - terms.sum()) <= 0.02 * np.linalg.norm(terms) + 1e-4
        require(is_near, f"has a gradient for {name} that differs from its finite differences")
