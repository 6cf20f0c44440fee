"""Geometry as ops. The manifold is a setting, and its curvature one more tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from eshkol_geometry import attention, faithful, means
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import Op, op
from eshkol_lang.tensors.parameters import Array, Operand
from eshkol_lang.tensors.sizes import Shape
from eshkol_port import manifolds

Result = Callable[[dtypes.DType, Shape, Shape], TensorType]
"""Gives a result's type from the dtype, the leading sizes and the shape of one point."""


def _split(tensors: Sequence[Abstract], rank: int) -> tuple[Shape, Shape]:
    """Return the sizes that the leading axes broadcast to, and the shape of one point."""
    rules.require(all(x.ndim >= rank for x in tensors), f"needs tensors of rank {rank} or more")
    point = tensors[0].shape[-rank:]
    for x in tensors[1:]:
        point = tuple(
            rules.unify(a, b, "dimensions") for a, b in zip(point, x.shape[-rank:], strict=True)
        )
    return rules.broadcast(*(x.shape[:-rank] for x in tensors)), point


def point(dtype: dtypes.DType, leading: Shape, shape: Shape) -> TensorType:
    return TensorType(dtype, (*leading, *shape))


def number(dtype: dtypes.DType, leading: Shape, shape: Shape) -> TensorType:
    return TensorType(dtype, leading)


def truth(dtype: dtypes.DType, leading: Shape, shape: Shape) -> TensorType:
    return TensorType(dtypes.BOOL, leading)


def resized(change: int) -> Result:
    return lambda dtype, leading, shape: TensorType(dtype, (*leading, shape[0] + change))


def _pairs(tensors: Sequence[Abstract]) -> TensorType:
    x, y = tensors
    rules.require(min(x.ndim, y.ndim) >= 2, "needs tensors of rank 2 or more")
    rules.unify(x.shape[-1], y.shape[-1], "dimensions")
    return TensorType(
        x.dtype, (*rules.broadcast(x.shape[:-2], y.shape[:-2]), x.shape[-2], y.shape[-2])
    )


def method(name: str, result: Result | None, attribute: str | None = None) -> Op:
    """Return the op of a manifold's method. With no `result`, it takes every pair of rows."""

    def rule(tensors: Sequence[Abstract], parameters: Any, manifold: str) -> TensorType:
        if result is None:
            return _pairs(tensors)
        rank = getattr(manifolds.kind_of(manifold), "point_rank", 1)
        return result(tensors[0].dtype, *_split(tensors, rank))

    def function(tensors: Sequence[Array], parameters: Sequence[Array], manifold: str, /) -> Array:
        space = manifolds.build(manifold, parameters)
        compute = getattr(space, attribute or name.replace("-", "_"), None)
        if compute is None:
            raise EshkolError("unsupported", f"{getattr(space, 'name', space)} has no {name}")
        return compute(*tensors)

    return op(name, rule=rule)(function)


def _at_curvature(name: str, compute: Callable[..., Array], result: Result | None) -> Op:
    def rule(tensors: Sequence[Abstract], curvature: Abstract) -> TensorType:
        return _pairs(tensors) if result is None else result(tensors[0].dtype, *_split(tensors, 1))

    def function(tensors: Sequence[Array], curvature: Array, /) -> Array:
        return compute(*tensors, curvature)

    return op(name, rule=rule)(function)


faithful_project = _at_curvature("project-to-ball", faithful.project, point)
faithful_distance = _at_curvature("poincare-distance", faithful.distance, number)
faithful_pairwise_distance = _at_curvature("hyperbolic-distance", faithful.pairwise_distance, None)
projected_distance = _at_curvature("projected-distance", attention.projected_distance, None)


def _averaged(points: Abstract, weights: Abstract | None, **_: Any) -> TensorType:
    rules.require(points.ndim >= 2, "needs points of rank 2 or more")
    leading = points.shape[:-2]
    if weights is not None:
        rules.require(weights.ndim >= 1, "needs a weight for each point")
        rules.unify(points.shape[-2], weights.shape[-1], "numbers of points and weights")
        leading = rules.broadcast(leading, weights.shape[:-1])
    return TensorType(points.dtype, (*leading, points.shape[-1]))


@op("frechet-mean", rule=_averaged)
def frechet_mean(
    points: Array,
    weights: Array | None,
    parameters: Sequence[Array],
    manifold: str,
    iterations: int,
    /,
) -> Array:
    space: Any = manifolds.build(manifold, parameters)
    return means.frechet_mean(space, points, weights, iterations=iterations)


def _attended(
    queries: Abstract, keys: Abstract, values: Abstract, mask: Any, **_: Any
) -> TensorType:
    scores = _pairs([queries, keys]).shape
    rules.require(values.ndim >= 2, "needs values of rank 2 or more")
    rules.unify(keys.shape[-2], values.shape[-2], "numbers of keys and values")
    rules.stretches_to(mask, scores, "mask")
    leading = rules.broadcast(scores[:-2], values.shape[:-2])
    return TensorType(queries.dtype, (*leading, queries.shape[-2], values.shape[-1]))


@op("geodesic-attention", rule=_attended)
def geodesic_attention(
    queries: Array,
    keys: Array,
    values: Array,
    curvature: Array,
    /,
    mask: Operand | None = None,
    *,
    causal: bool = False,
    heads: int | None = None,
    scale: Array | None = None,
    faithful: bool = False,
) -> Array:
    """`values` averaged by the softmax of `-scale` times each key's distance from a query.

    Queries and keys are projected into the ball. `mask` is 0 where a key is hidden, `causal` hides
    later keys, and `heads` cuts the last axis into parts that attend separately.
    """
    factor = jnp.ones((), queries.dtype) if scale is None else scale
    options: dict[str, Any] = {
        "causal": causal,
        "heads": heads,
        "scale": factor,
        "faithful": faithful,
    }
    return attention.geodesic_attention(queries, keys, values, curvature, mask, **options)
