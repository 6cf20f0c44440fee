"""A model's arrays as the weights of a graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np

from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.model.port import Outside, Port
from eshkol_references.jax_models import JaxModel


def store(
    model: JaxModel, leaves: Mapping[str, Any], graph: Graph
) -> tuple[list[Abstract | None], dict[str, str]]:
    """Return a weight for each leaf, or None for a random key, and each weight's name outside."""
    names = _linen_names(leaves) if model.has_collections else {x: x or "weight" for x in leaves}
    stored: list[Abstract | None] = []
    for outside, x in leaves.items():
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            stored.append(None)
            continue
        array = np.array(x)
        role = model.role_of(outside) if dtypes.is_float(array.dtype) else "constant"
        stored.append(value := Abstract(array.dtype, array.shape))
        graph.weights[value] = Weight(names[outside], array, role)
    return stored, {name: outside or name for outside, name in names.items()}


def forget_unused_constants(graph: Graph) -> None:
    users = graph.users()
    for value in [
        x for x, each in graph.weights.items() if each.role == "constant" and not users[x]
    ]:
        del graph.weights[value]


def provenance(port: Port, outside: Mapping[str, str]) -> dict[str, Outside]:
    known = {path: port.provenance.outside(path) for path in port.weights}
    found = {path: Outside(outside.get(x.name, x.name), x.axes) for path, x in known.items()}
    return {path: each for path, each in found.items() if each != Outside(path)}


def _linen_names(leaves: Collection[str]) -> dict[str, str]:
    """The collections are merged, and modules such as `Block_0` and `Block_1` make a list."""
    paths = {name: name.partition(".")[2] for name in leaves}
    if len(set(paths.values())) < len(paths):
        return {name: name for name in leaves}
    listed = _listed(list(paths.values()))
    return {name: listed[path] for name, path in paths.items()}


def _listed(paths: list[str]) -> dict[str, str]:
    inside = defaultdict[str, list[str]](list)
    for path in paths:
        head, _, rest = path.partition(".")
        inside[head] += [rest] if rest else []
    renamed = {head: head for head in inside}
    for stem in {match[1] for head in inside if (match := re.fullmatch(r"(.+)_0", head))}:
        members = [head for head in inside if re.fullmatch(rf"{re.escape(stem)}_\d+", head)]
        is_counted = set(members) == {f"{stem}_{n}" for n in range(len(members))}
        are_blocks = all(any("." in rest for rest in inside[head]) for head in members)
        if members[1:] and is_counted and are_blocks and stem not in inside:
            renamed |= {head: ".".join(head.rsplit("_", 1)) for head in members}
    found = {head: head for head, rests in inside.items() if not rests}
    for head, rests in inside.items():
        found |= {f"{head}.{old}": f"{renamed[head]}.{new}" for old, new in _listed(rests).items()}
    return found
