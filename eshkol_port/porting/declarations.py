"""The `weight` forms that keep stored floats from training."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from eshkol_lang.graph.graph import Graph
from eshkol_lang.syntax.forms import Form
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.porting.spelling import form, name, option
from eshkol_port.porting.steps import Path


def declarations(graph: Graph, paths: Mapping[Abstract, Path]) -> list[Form]:
    by_field: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for value, weight in graph.weights.items():
        if dtypes.is_float(value.dtype):
            by_field[paths[value][-1]][".".join(paths[value])] = weight.role
    return [
        form("weight", name(pattern), *option("role", name(role)))
        for field, roles in by_field.items()
        for pattern, role in _patterns(field, roles)
    ]


def _patterns(field: str, roles: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """One line serves all weights of a field, or one weight of each layer, if their roles agree."""
    is_uniform = len(set(roles.values())) == 1 and field not in roles
    groups: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for path, role in roles.items():
        if role != "trained":
            pattern = f"*.{field}" if is_uniform else re.sub(r"(?<=\.)\d+(?=\.)", "*", path)
            groups[pattern, role].append(path)
    for (pattern, role), members in groups.items():
        matched = (other for path, other in roles.items() if fnmatchcase(path, pattern))
        is_exact = len(members) > 1 and set(matched) == {role}
        yield from ((each, role) for each in ([pattern] if is_exact else members))
