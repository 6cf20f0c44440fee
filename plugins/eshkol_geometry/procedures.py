"""Manifolds, and the maps on them."""

from __future__ import annotations

import inspect
from typing import Any

from eshkol_geometry import means, ops
from eshkol_lang.data import Record, Symbol, Tensor
from eshkol_lang.evaluator.procedures import Library, OpProcedure
from eshkol_lang.tensors.op import Op
from eshkol_port.manifolds import check_parameters, describe, is_manifold, manifold_value

library = Library({"geodesic-attention": OpProcedure(ops.geodesic_attention)})


@library.define("make-manifold")
def _make(name: Symbol, *parameters: Any) -> Record:
    """The manifold that a plugin has registered under `name`."""
    value = manifold_value(name.name, *parameters)
    check_parameters(value)
    return value


@library.define("manifold?")
def _is_manifold(value: Any) -> bool:
    """Whether `value` is a manifold of this module."""
    return is_manifold(value)


def _define(operation: Op, operands: str, doc: str | None = None) -> None:
    """Without a `doc`, it is only for `geometry.esk`."""

    def procedure(manifold: Any, *tensors: Any) -> Tensor:
        description, variables = describe(manifold)
        return Tensor(operation(tensors, variables, description))

    names = "manifold", *operands.split()
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in names]
    procedure.__doc__, procedure.__signature__ = doc, inspect.Signature(parameters)  # type: ignore[attr-defined]
    library.define(operation.name if doc else f"%{operation.name}")(procedure)


for _name, _operands, _result, _doc in (
    ("project", "x", ops.point, "The point of the manifold that `x` is brought to."),
    ("to-tangent", "x v", ops.point, "The part of `v` that is tangent at `x`."),
    ("riemannian-gradient", "x gradient", ops.point, "The tangent that a `gradient` stands for."),
    ("faithful-gradient", "x gradient", ops.point, "What qLLM's C takes for that tangent."),
    ("inner", "x u v", ops.number, "The inner product of two tangents at `x`."),
    (
        "distance",
        "x y",
        ops.number,
        "The length of the shortest path. At `x = y` its gradient is 0.",
    ),
    (
        "squared-distance",
        "x y",
        ops.number,
        "The square of `distance`, which is smooth at `x = y`.",
    ),
    ("pairwise-distance", "x y", None, "The `distance` from each row of `x` to each row of `y`."),
    ("exp-map", "x v", ops.point, "Where the geodesic from `x` with the velocity `v` leads."),
    ("log-map", "x y", ops.point, "The shortest tangent at `x` that `exp-map` takes to `y`."),
    ("retract", "x v", ops.point, "A cheaper `exp-map`, which agrees with it to first order."),
    ("transport", "x y v", ops.point, "The tangent `v` at `x`, carried in parallel to `y`."),
):
    _define(ops.method(_name, _result), _operands, _doc)
_define(ops.method("on-manifold?", ops.truth, "contains"), "x", "Whether each point lies on it.")
_define(ops.method("saturated?", ops.truth, "is_saturated"), "x", "Whether each is at its edge.")
_define(ops.method("exp-map0", ops.point), "v")
_define(ops.method("log-map0", ops.point), "y")
_define(ops.method("mobius-add", ops.point), "x y")
_define(ops.method("to-ball", ops.resized(-1)), "x")
_define(ops.method("from-ball", ops.resized(1)), "x")

library |= {
    "%projected-distance": OpProcedure(ops.projected_distance),
    "%faithful-project": OpProcedure(ops.faithful_project),
    "%faithful-distance": OpProcedure(ops.faithful_distance),
    "%faithful-pairwise-distance": OpProcedure(ops.faithful_pairwise_distance),
}


@library.define("frechet-mean")
def _frechet_mean(
    manifold: Any, points: Any, weights: Any = False, *, iterations: int = means.ITERATIONS
) -> Tensor:
    """The point with the least weighted sum of squared distances to the rows of `points`."""
    description, variables = describe(manifold)
    return Tensor(ops.frechet_mean(points, weights, variables, description, iterations))
