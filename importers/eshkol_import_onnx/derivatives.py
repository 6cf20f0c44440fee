"""The training domain's Gradient, which differentiates a part of the graph around it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import onnx_ir as ir

from eshkol_import_onnx.loading import needed_nodes, values_by_name
from eshkol_lang.tensors import rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.transforms.lifting import differentiate

Recompute = Callable[[Mapping[ir.Value, Any], Sequence[ir.Node], ir.Value], Abstract]


def gradients(node: ir.Node, inputs: Sequence[Any], recompute: Recompute) -> list[Abstract]:
    """Return those of the sum of `y` by each of `xs`, where `xs` and `zs` are the node's inputs."""
    assert node.graph is not None
    known, attributes = values_by_name(node.graph), node.attributes
    xs, zs = (list(attributes.get_strings(key, [])) for key in ("xs", "zs"))
    names = [*xs, *zs, str(attributes.get_string("y"))]
    rules.require(set(names) <= known.keys(), "names a value that its graph lacks")
    rules.require(len(inputs) == len(xs + zs), "needs an input for each of xs and zs")
    *variables, y = (known[name] for name in names)
    nodes = needed_nodes(node.graph, [y], given=variables)

    def run(arrays: list[Any]) -> list[Any]:
        given = dict(zip(variables, [*arrays, *inputs[len(xs) :]], strict=True))
        return [recompute(given, nodes, y)]

    def of_sum(f: Any, arrays: list[Any]) -> tuple[Any, None]:
        return jax.grad(lambda arrays: f(arrays)[0][0].sum())(arrays), None

    return differentiate(of_sum, "reverse", run, inputs[: len(xs)])
