"""A Flax module, a function of the inputs, or a pair of a function and its parameters."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_references.calling import blaming, call, named

Arrays = Mapping[str, Any]


class JaxFunction:
    """A function that JAX cannot trace, such as one in NumPy, has only its outputs compared."""

    is_informal = True

    def __init__(self, thing: Any) -> None:
        self.name, self._apply, params = _opened(thing)
        leaves, self._layout = jax.tree.flatten_with_path(params)
        self._leaves = {
            jax.tree_util.keystr(at, simple=True, separator=".").removesuffix(".value"): x
            for at, x in leaves
        }
        self._is_wide = jax.enable_x64.value

    @contextmanager
    def _running(self, inputs: Arrays) -> Iterator[None]:
        """It runs in as many bits as its owner runs it in. JAX's random numbers depend on that."""
        is_wide = self._is_wide or any(x.dtype == dtypes.F64 for x in inputs.values())
        with blaming(self.name), jax.enable_x64(is_wide):
            yield

    def _run(self, floats: Arrays, inputs: Arrays) -> dict[str, Any]:
        params = jax.tree.unflatten(self._layout, {**self._leaves, **floats}.values())
        return named(self._apply(params, inputs))

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._running(inputs):
            outputs = self._run({}, {name: jnp.asarray(x) for name, x in inputs.items()})
        if not outputs:
            raise EshkolError("reference", f"{self.name} returns no array")
        return outputs

    def weights(self) -> Arrays:
        return {name: x for name, x in self._leaves.items() if _is_float(x)}

    def gradients(self, inputs: Arrays, cotangents: Arrays) -> Arrays:
        def total(weights: Arrays, floats: Arrays) -> Any:
            outputs = self._run(weights, {**inputs, **floats})
            return sum(jnp.vdot(outputs[name], factors) for name, factors in cotangents.items())

        floats = {name: x for name, x in inputs.items() if _is_float(x)}
        if not (floats or self.weights()):
            return {}
        with self._running(inputs):
            try:
                of_weights, of_inputs = jax.grad(total, (0, 1))(self.weights(), floats)
            except jax.errors.TracerArrayConversionError:
                return {}
        return of_weights | of_inputs

    def intermediates(self, inputs: Arrays) -> Arrays:
        names = list(inputs)
        with self._running(inputs):
            traced = jax.make_jaxpr(lambda *xs: self._run({}, dict(zip(names, xs, strict=True))))(
                *inputs.values()
            )
            found = _values(traced, list(inputs.values()))
            return {
                f"{label} (operation {n})": np.asarray(x) for n, (label, x) in enumerate(found, 1)
            }


def _is_float(x: Any) -> bool:
    return isinstance(getattr(x, "dtype", None), np.dtype) and dtypes.is_float(x.dtype)


def _opened(thing: Any) -> tuple[str, Callable[[Any, Arrays], Any], Any]:
    """Return a name, a function of the parameters and the inputs, and the parameters."""
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if nnx and isinstance(thing, nnx.Module):
        (module := nnx.clone(thing)).eval()
        layout, state = nnx.split(module)
        return (
            f"the Flax module {type(thing).__name__}",
            lambda p, xs: call(nnx.merge(layout, p, copy=True), thing, xs),
            state,
        )
    module, params = thing if isinstance(thing, tuple) else (thing, None)
    if linen and isinstance(module, linen.Module):
        if params is None:
            with blaming("a Linen module that is not bound to its variables"):
                module, params = module.unbind()
        return (
            f"the Flax module {type(module).__name__}",
            lambda p, xs: call(module.apply, module.__call__, xs, p),
            params,
        )
    name = f"the function {getattr(module, '__name__', type(module).__name__)}"
    if isinstance(thing, tuple):
        return name, lambda p, xs: call(module, module, xs, p), params
    return name, lambda _, xs: call(module, module, xs), None


def _values(closed: Any, arguments: list[Any]) -> Generator[tuple[str, Any], None, list[Any]]:
    """Evaluate a jaxpr, and those that it calls, and yield each result. Return its outputs."""
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(variables: Any) -> list[Any]:
        return [v.val if isinstance(v, Literal) else known[v] for v in variables]

    for equation in jaxpr.eqns:
        primitive, settings = equation.primitive, equation.params
        if primitive.name in ("jit", "pjit", "custom_jvp_call", "custom_vjp_call"):
            results = yield from _values(
                settings.get("jaxpr") or settings["call_jaxpr"], read(equation.invars)
            )
        else:
            results = primitive.bind(*read(equation.invars), **settings)
            results = results if primitive.multiple_results else [results]
            scope = str(equation.source_info.name_stack)
            label = f"{primitive.name} in {scope}" if scope else primitive.name
            yield from ((label, x) for x in results if isinstance(x.dtype, np.dtype))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)
