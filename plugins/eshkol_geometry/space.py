"""What the manifolds share: their checks, and all that follows from a few of their maps."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from eshkol_geometry.numerics import root
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.tensors.op import current_handler, execute
from eshkol_lang.tensors.sizes import show_shape
from eshkol_port.manifolds import narrow_type, stored_as

Method = TypeVar("Method", bound=Callable[..., Any])


def is_exporting() -> bool:
    return current_handler() is not execute


def stored_type(x: Array) -> dtypes.DType:
    """Return the type that `x` had before an `operation` widened it."""
    return x.dtype if (narrow := narrow_type.get()) is None else narrow


def tolerance(x: Array) -> float:
    """Return the relative error up to which `x` counts as on its manifold."""
    return max(1e-4, 2 * float(jnp.finfo(stored_type(x)).eps))


def tracing_key() -> tuple[bool, str]:
    """Return all that a trace depends on besides its arguments."""
    return is_exporting(), str(narrow_type.get())


def as_floats(*arrays: Any) -> tuple[list[Array], Any]:
    """Return the arrays in one float type of 32 bits or more, and the type that they came in."""
    given = [jnp.asarray(array) for array in arrays]
    dtype = jnp.result_type(*given, float)
    return [array.astype(dtypes.accumulator(dtype)) for array in given], dtype


def operation(method: Method, *, pairs: bool = False) -> Method:
    """Check a method's arrays, compile it, and have it compute in float32 or better."""

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(_: Any, space: Space, *arrays: Any) -> Any:
        wide, dtype = as_floats(*arrays)
        with stored_as(dtype):
            result = method(space, *wide)
        return result.astype(dtype) if dtypes.is_float(result.dtype) else result

    @functools.wraps(method)
    def checked(space: Space, *arrays: Any, **named: Any) -> Any:
        if named:
            arrays = inspect.signature(method).bind(space, *arrays, **named).args[1:]
        given = [jnp.asarray(array) for array in arrays]
        space.check_shapes(
            method.__name__.strip("_"), [array.shape for array in given], pairs=pairs
        )
        return compiled(tracing_key(), space, *given)

    return checked  # type: ignore[return-value]


def on_pairs(method: Method) -> Method:
    """An `operation` from `[… n d]` and `[… m d]` to `[… n m]`."""
    return operation(method, pairs=True)


def checked_curvature(name: str, curvature: Any, wanted: str, holds: Callable[[Any], Any]) -> Any:
    """Return `curvature`, having refused a wrong one. Under `jax.jit` that one becomes NaN."""
    array = curvature if isinstance(curvature, jax.Array) else jax.device_get(curvature)
    if jnp.ndim(array) or not jnp.isrealobj(array):
        message = f"the curvature of {name} is one real number, got the shape {jnp.shape(array)}"
        raise EshkolError("curvature", message)
    hint = "hyperbolic space has a negative curvature, such as -1, and a sphere a positive one"
    if (known := concrete(array)) is not None:
        if not (holds(known) and abs(known) < float("inf")):
            message = f"the curvature of {name} must be {wanted}, got {known}"
            raise EshkolError("curvature", message, hint=hint)
        return curvature
    message = f"the curvature of {name} must be {wanted}"
    failures.require(holds(curvature), jnp.zeros((), int), "curvature", message)
    return jnp.where(holds(curvature), curvature, jnp.nan)


class Space:
    """A manifold whose points lie along the last axis. The axes before it broadcast.

    A subclass is a pytree of its `parameters`, so that JAX can differentiate a curvature.
    """

    name: ClassVar[str]
    point_rank: ClassVar[int] = 1
    least_size: ClassVar[int] = 1
    parameters: tuple[Any, ...] = ()

    def tree_flatten(self) -> tuple[tuple[Any, ...], Any]:
        return self.parameters, None

    @classmethod
    def tree_unflatten(cls, _: Any, parameters: Any) -> Self:
        space = object.__new__(cls)
        space.parameters = tuple(parameters)
        return space

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.parameters))})"

    def check_shapes(self, what: str, shapes: list[tuple[int, ...]], pairs: bool = False) -> None:
        def refuse(objection: str) -> EshkolError:
            given = " and ".join(map(show_shape, shapes))
            message = f"{what.replace('_', '-')} on {self.name} needs {objection}, got {given}"
            return EshkolError("shape-mismatch", message)

        rank = self.point_rank + pairs
        if any(len(shape) < rank for shape in shapes):
            raise refuse(f"tensors of rank {rank} or more")
        points = {shape[-self.point_rank :] for shape in shapes}
        if len(points) > 1:
            raise refuse("points and tangents of one dimension")
        if objection := self.objection_to(points.pop()):
            raise refuse(objection)
        try:
            jnp.broadcast_shapes(*(shape[:-rank] for shape in shapes))
        except ValueError:
            raise refuse("leading axes that broadcast") from None

    def objection_to(self, point: tuple[int, ...]) -> str | None:
        """Return what a point of this shape lacks."""
        is_short = isinstance(point[-1], int) and point[-1] < self.least_size
        return f"{self.least_size} or more coordinates" if is_short else None

    def _lacks(self, what: str) -> Any:
        raise EshkolError("unsupported", f"{self.name} has no {what} here")

    def project(self, x: Array) -> Array:
        """Return the point of the manifold that `x` is brought to."""
        return self._lacks("project")

    def contains(self, x: Array) -> Array:
        """Return whether each point lies on the manifold, up to rounding."""
        return self._lacks("contains")

    def to_tangent(self, x: Array, v: Array) -> Array:
        """Return the part of `v` that is tangent at `x`."""
        return self._lacks("to-tangent")

    def inner(self, x: Array, u: Array, v: Array) -> Array:
        """Return the inner product of two tangents at `x`."""
        return self._lacks("inner")

    def squared_distance(self, x: Array, y: Array) -> Array:
        """Return the square of `distance`, which is smooth where `x = y`."""
        return self._lacks("squared-distance")

    def pairwise_squared_distance(self, x: Array, y: Array) -> Array:
        """Return the `squared_distance` from each row of `x` to each row of `y`."""
        return self._lacks("pairwise-distance")

    def exp_map(self, x: Array, v: Array) -> Array:
        """Return where the geodesic from `x` with the velocity `v` is after unit time."""
        return self._lacks("exp-map")

    def log_map(self, x: Array, y: Array) -> Array:
        """Return the shortest tangent at `x` that `exp_map` takes to `y`."""
        return self._lacks("log-map")

    def transport(self, x: Array, y: Array, v: Array) -> Array:
        """Return the tangent `v` at `x`, carried in parallel along the geodesic to `y`."""
        return self._lacks("transport")

    def faithful_gradient(self, x: Array, gradient: Array) -> Array:
        """Return what qLLM's C code takes for the `riemannian_gradient`."""
        return self._lacks("faithful gradient")

    @operation
    def distance(self, x: Array, y: Array) -> Array:
        """Return the length of the shortest path. Where `x = y`, its gradient is 0."""
        return root(self.squared_distance(x, y))

    @on_pairs
    def pairwise_distance(self, x: Array, y: Array) -> Array:
        """Return the `distance` from each row of `x` to each row of `y`."""
        return root(self.pairwise_squared_distance(x, y))

    @operation
    def retract(self, x: Array, v: Array) -> Array:
        """Return a point that agrees with `exp_map` to first order in `v`."""
        return self.project(x + v)

    @operation
    def riemannian_gradient(self, x: Array, gradient: Array) -> Array:
        """Return the tangent that stands for the `gradient` of a function of the coordinates."""
        return self.to_tangent(x, gradient)

    @operation
    def is_saturated(self, x: Array) -> Array:
        """Return whether each point is as far out as `project` allows."""
        return jnp.zeros(x.shape[: -self.point_rank], bool)

    @operation
    def squared_speed(self, x: Array, v: Array) -> Array:
        """Return, for each coordinate, the squared length of the part of `v` that it belongs to."""
        lengths = jnp.expand_dims(self.inner(x, v, v), range(-self.point_rank, 0))
        return jnp.broadcast_to(lengths, jnp.broadcast_shapes(x.shape, v.shape))

    def advance(self, x: Array, v: Array, carried: Array) -> tuple[Array, Array]:
        """Return the point that a step `v` reaches, and the tangent `carried` there."""
        y = self.exp_map(x, v)
        return y, self.transport(x, y, carried)

    def stiffness(self, squared_distance: Array) -> Array:
        """Return a bound on the Hessian of half the squared distance."""
        return jnp.ones_like(squared_distance)
