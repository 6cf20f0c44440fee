"""Weights into a model from a checkpoint, and out of it in a checkpoint's form."""

from __future__ import annotations

import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np

from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.tensors import dtypes
from eshkol_port.checkpoints import doubts
from eshkol_port.checkpoints.evidence import Evidence
from eshkol_port.checkpoints.likeness import Order
from eshkol_port.checkpoints.matching import Matching
from eshkol_port.checkpoints.orienting import Pair, orient
from eshkol_port.checkpoints.reading import read_checkpoint
from eshkol_port.files import output
from eshkol_port.files.arrays import write_safetensors
from eshkol_port.model.model import Model
from eshkol_port.model.port import CHECKPOINT_KEY

_LISTED = 50


def with_weights(model: Model, place: Any) -> tuple[Model, list[str]]:
    """Return the model with a checkpoint's values, and what the user should know of it."""
    matching, orders = _matched(model, place)
    title, loaded = matching.checkpoint.title, {}
    for path, (name, *_) in matching.places.items():
        ours, order = matching.ours.weights[path], orders[path, name]
        array = matching.theirs[name].reshape([ours.shape[axis] for axis in order])
        loaded[path] = _converted(name, array.transpose(np.argsort(order)), ours.dtype)
    notes = [
        *matching.notes,
        *_rounded({path: (matching.theirs[name], loaded[path]) for path, name in orders}),
        *_listed(f"kept, because {title} has nothing for them", matching.unplaced),
        *_listed(f"not loaded from {title}, because the model lacks them", matching.spare),
        *_resemblances(matching),
    ]
    factors = model._program.adapters.settled(model._weights, {})
    if fresh := {name: x for name, x in factors.items() if _base_of(name) in loaded}:
        notes.append("the adapters of the loaded weights start again from no change")
    changed, before = copy.copy(model), model._provenance
    with jax.enable_x64(True):
        changed._weights = model._weights | {
            path: _placed_as(model._weights[path], x) for path, x in (loaded | fresh).items()
        }
    metadata = {**before.metadata, CHECKPOINT_KEY: title}
    changed._provenance = replace(before, metadata=metadata, trained_steps=0)
    return changed, notes


def export_like(model: Model, target: Path, place: Any, *, force: bool) -> list[str]:
    """Write every tensor that a checkpoint has, and return what the user should know of them."""
    if target.suffix.lower() != ".safetensors":
        message = f"--like writes safetensors, and not {target.name}"
        raise EshkolError("usage", message, hint="end the output's name in .safetensors")
    output.check_file(target, force=force)
    matching, orders = _matched(model, place)
    title, metadata = matching.checkpoint.title, matching.checkpoint.metadata
    written: dict[str, np.ndarray] = {}
    sources: dict[str, str] = {}
    for (path, name), order in orders.items():
        theirs = matching.theirs[name]
        array = matching.ours.weights[path].transpose(order).reshape(theirs.shape)
        array = _converted(path, array, theirs.dtype)
        if name in written and not np.array_equal(written[name], array):
            message = f"{sources[name]} and {path} differ, but {title} has only {name} for both"
            raise EshkolError("checkpoint", message, hint="use a checkpoint that stores both")
        written[name], sources[name] = array, path
    with output.new_file(target, force=force) as draft:
        write_safetensors(draft, {**matching.theirs, **written}, metadata or None)
    return [
        *matching.notes,
        *_rounded({name: (matching.ours.weights[path], written[name]) for path, name in orders}),
        *_listed(f"copied from {title}, because the model lacks them", matching.spare),
        *_listed(f"NOT written, because {title} has no place for them", matching.unplaced),
        *_resemblances(matching),
    ]


def _placed_as(old: jax.Array, array: np.ndarray) -> jax.Array:
    return jax.device_put(array, old.sharding if old.committed else None)


def _base_of(factor: str) -> str:
    """Return the weight that `lora.PATH.up` adapts."""
    return factor.partition(".")[2].rpartition(".")[0]


def _matched(model: Model, place: Any) -> tuple[Matching, dict[Pair, Order]]:
    matching = Matching(Evidence(model), checkpoint := read_checkpoint(place))
    matching.notes[:0] = checkpoint.notes
    doubts.check_pairs(matching)
    orders = orient(matching)
    doubts.check_values(matching, orders)
    return matching, orders


def _converted(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(all="ignore"):
        result = np.asarray(array, dtype, order="C")
    if dtype != array.dtype:
        is_float = dtypes.is_float(dtype)
        if (np.isfinite(result) != np.isfinite(array) if is_float else result != array).any():
            message = f"{name} holds numbers that {dtypes.name_of(dtype)} cannot"
            raise EshkolError("checkpoint", message, hint="use a checkpoint of the model's dtype")
    return result


def _rounded(changes: dict[str, tuple[np.ndarray, np.ndarray]]) -> list[str]:
    narrowed = [
        dtypes.name_of(new.dtype)
        for old, new in changes.values()
        if dtypes.is_float(new.dtype) and new.dtype != old.dtype and new.itemsize <= old.itemsize
    ]
    kinds = listing(sorted(set(narrowed)))
    return [f"rounded {counted(len(narrowed), 'tensor')} to {kinds}"] if narrowed else []


def _listed(what: str, names: list[str]) -> list[str]:
    return [f"{what}: {listing(names, _LISTED)}"] if names else []


def _resemblances(matching: Matching) -> list[str]:
    return [
        f"WARNING: {path} was NOT paired with {listing(others, 3)}, which it resembles; "
        "if they are one weight, give it the checkpoint's name"
        for path in matching.unplaced
        if (others := doubts.lookalikes(matching, path))
    ]
