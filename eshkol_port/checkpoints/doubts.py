"""The pairings that would give wrong numbers without a sign of it. Each is refused."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import type_of
from eshkol_port.checkpoints import likeness
from eshkol_port.checkpoints.matching import Matching
from eshkol_port.checkpoints.names import module_of
from eshkol_port.checkpoints.orienting import Pair

_ADAPTER = re.compile(r"(^|\.)lora[._]")
_VARIANCE = re.compile(r"(^|\.)(running_var|moving_variance)$")
_UNFOLDED_HINT = (
    "export to ONNX again without folding (optimize=False, or do_constant_folding=False and "
    "training=PRESERVE), and import that"
)


def check_pairs(matching: Matching) -> None:
    _refuse_adapters(matching)
    if not matching.places:
        ours, theirs = listing(matching.ours.weights, 2), listing(matching.theirs, 2)
        message = f"no weight of the model ({ours}) is in {matching.checkpoint.title} ({theirs})"
        raise _refusal(message, "name the checkpoint of the same architecture")
    _refuse_folded_norms(matching)
    _refuse_misfits(matching)
    _refuse_untied(matching)
    _refuse_missed(matching)


def check_values(matching: Matching, orders: Mapping[Pair, likeness.Order]) -> None:
    """An exporter may have stored `1 + w` or `w / 8`, in the place of the `w` that it names."""

    def is_computed(path: str, name: str) -> bool:
        theirs, order = matching.theirs[name], orders[path, name]
        if theirs.ndim > 1:
            return all(likeness.is_rescaled(x, theirs, order) for x in matching.ours.values(path))
        return not any(
            likeness.is_same(x, theirs, order) or matching.distance(x, name) < likeness.NEAR
            for x in matching.ours.values(path)
        )

    if matching.checkpoint.is_port:
        return
    if found := [p for p, name in orders if p in matching.ours.anonymous and is_computed(p, name)]:
        message = f"the original's exporter computed {listing(found, 4)}, and not as a plain copy"
        raise _refusal(f"{message} of what {matching.checkpoint.title} holds", _UNFOLDED_HINT)


def lookalikes(matching: Matching, path: str) -> list[str]:
    """Return the spare tensors that a weight may be, or may have been computed from."""
    size, home = matching.ours.weights[path].size, _home(matching, path)
    return [
        name
        for name in matching.spare
        if dtypes.is_float((theirs := matching.theirs[name]).dtype) or theirs.dtype.itemsize == 1
        if theirs.size == size or (home is not None and name.startswith(home))
    ]


def _home(matching: Matching, path: str) -> str | None:
    """Return the module whose tensors, of any size, may have gone into a weight.

    A nameless one's path is only a guess. Unless it is a plain layer's, it may be made of anything,
    as an LSTM's is of its gates.
    """
    ours, name = matching.ours, matching.renaming(path)
    if path not in ours.anonymous or ours.is_constant(path):
        return module_of(name) or None
    return name.partition(".")[0] if ours.is_layer_matrix(path) else ""


def _refusal(message: str, hint: str) -> EshkolError:
    return EshkolError("checkpoint", message, hint=hint)


def _refuse_adapters(matching: Matching) -> None:
    if factors := [name for name in matching.spare if _ADAPTER.search(name)]:
        message = f"{matching.checkpoint.title} holds LoRA factors: {listing(factors, 2)}"
        raise _refusal(message, "merge them first, as PEFT's merge_and_unload does")


def _refuse_folded_norms(matching: Matching) -> None:
    """A norm that the model lacks, among layers that it has, is in those layers' weights."""
    placed = [name for found in matching.places.values() for name in found]
    norms = [module_of(name).removesuffix(".") for name in matching.spare if _VARIANCE.search(name)]
    if folded := [x for x in norms if any(name.startswith(module_of(x)) for name in placed)]:
        message = (
            f"the model lacks the batch norms of {matching.checkpoint.title}, which its exporter "
            f"must have folded into other weights: {listing(folded, 3)}"
        )
        raise _refusal(message, _UNFOLDED_HINT)


def _refuse_misfits(matching: Matching) -> None:
    def kind(array: np.ndarray) -> object:
        """A type of one byte holds codes, which mean nothing without their scales."""
        return array.dtype if array.dtype.itemsize == 1 else dtypes.is_float(array.dtype)

    misfits = [
        f"{path} is {type_of(ours)}, but {name} is {type_of(theirs)}"
        for path, (name, *_) in matching.places.items()
        for ours, theirs in [(matching.ours.weights[path], matching.theirs[name])]
        if not matching.orders(path, name) or kind(ours) != kind(theirs)
    ]
    if misfits:
        raise _refusal(
            f"the model does not fit {matching.checkpoint.title}: {listing(misfits, 3)}",
            "give a new head a path of its own; import a quantised model with --dequantize",
        )


def _refuse_untied(matching: Matching) -> None:
    for path, (name, *_) in matching.places.items():
        others = [each for each in matching.spare if matching.orders(path, each)]
        if others and matching.ours.is_tied(path):
            message = (
                f"the model reads {path} both as embeddings and as a matrix, but in "
                f"{matching.checkpoint.title}, {name} and {listing(others, 3)} differ"
            )
            raise _refusal(message, "untie the weight in model.esk, or use a tied checkpoint")


def _refuse_missed(matching: Matching) -> None:
    """A weight that came with the port and found no place may still be one of the spare tensors."""
    missed = [
        f"{path} ({listing(others, 2)})"
        for path in matching.unplaced
        if path not in matching.ours.new and (others := lookalikes(matching, path))
        if not _is_known_to_differ(matching, path)
    ]
    if missed:
        raise _refusal(
            f"neither names nor values show whether these weights are the tensors of "
            f"{matching.checkpoint.title} that they resemble: {listing(missed, 4)}",
            "use the checkpoint that the model was made from, with its original in place",
        )


def _is_known_to_differ(matching: Matching, path: str) -> bool:
    """The original named it, has the checkpoint's values elsewhere, and has other values here."""
    ours = matching.ours
    if path in ours.anonymous or (before := ours.imported(path)) is None:
        return False
    if not dtypes.is_float(before.dtype) or before.min() == before.max():
        return False
    pairs = [(ours.imported(p), found[0]) for p, found in matching.places.items()]
    distances = [matching.distance(x, name) for x, name in pairs if x is not None and x.ndim > 1]
    own = [matching.distance(before, name) for name in lookalikes(matching, path)]
    is_related = max(distances, default=np.inf) < likeness.NEAR
    return is_related and min(own) > likeness.NEAR and max(own) < np.inf
