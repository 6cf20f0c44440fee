"""Products of manifolds."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_geometry.space import Space, on_pairs, operation
from eshkol_lang.errors import EshkolError


def _by_parts(name: str, join: Callable[[Sequence[Array]], Array]) -> Any:
    def method(self: Product, *arrays: Array) -> Array:
        return join(self._each(name, *arrays))

    method.__name__ = name
    method.__signature__ = inspect.signature(getattr(Space, name))  # type: ignore[attr-defined]
    return (on_pairs if name.startswith("pairwise") else operation)(method)


def _side_by_side(parts: Sequence[Array]) -> Array:
    return jnp.concatenate(parts, -1)


def _total(parts: Sequence[Array]) -> Array:
    return sum(parts[1:], parts[0])


@jax.tree_util.register_pytree_node_class
class Product(Space):
    """`Product((Ball(), 2), (Sphere(), 3))` has each part's coordinates in turn."""

    name = "a product"

    def __init__(self, *parts: tuple[Space, int]) -> None:
        if not parts or not all(map(_is_part, parts)):
            message = "a product needs pairs of a manifold of vectors and its count of coordinates"
            raise EshkolError("wrong-type", message)
        self.parameters, self.sizes = zip(*parts, strict=True)

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return self.parameters, self.sizes

    @classmethod
    def tree_unflatten(cls, sizes: Any, parameters: Any) -> Self:
        product = super().tree_unflatten(None, parameters)
        product.sizes = sizes
        return product

    def objection_to(self, point: tuple[int, ...]) -> str | None:
        return None if point[-1] == sum(self.sizes) else f"{sum(self.sizes)} coordinates"

    def _each(self, name: str, *arrays: Array) -> list[Any]:
        pieces = (jnp.split(array, list(accumulate(self.sizes))[:-1], -1) for array in arrays)
        return [
            getattr(part, name)(*own) for part, *own in zip(self.parameters, *pieces, strict=True)
        ]

    project = _by_parts("project", _side_by_side)
    to_tangent = _by_parts("to_tangent", _side_by_side)
    riemannian_gradient = _by_parts("riemannian_gradient", _side_by_side)
    exp_map = _by_parts("exp_map", _side_by_side)
    log_map = _by_parts("log_map", _side_by_side)
    retract = _by_parts("retract", _side_by_side)
    transport = _by_parts("transport", _side_by_side)
    squared_speed = _by_parts("squared_speed", _side_by_side)
    inner = _by_parts("inner", _total)
    squared_distance = _by_parts("squared_distance", _total)
    pairwise_squared_distance = _by_parts("pairwise_squared_distance", _total)
    contains = _by_parts("contains", lambda parts: jnp.stack(parts).all(0))
    is_saturated = _by_parts("is_saturated", lambda parts: jnp.stack(parts).any(0))

    def stiffness(self, squared_distance: Array) -> Array:
        return jnp.stack([part.stiffness(squared_distance) for part in self.parameters]).max(0)


def _is_part(part: Any) -> bool:
    match part:
        case (Space(point_rank=1), int(size)):
            return size > 0
    return False
