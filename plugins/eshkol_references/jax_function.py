"""A Flax module, a function of the inputs, or a pair of a function and its parameters."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_references.calling import blaming, named
from eshkol_references.jax_models import open_model

Arrays = Mapping[str, Any]


class JaxFunction:
    """A function that JAX cannot trace, such as one in NumPy, has only its outputs compared."""

    is_informal = True

    def __init__(self, thing: Any) -> None:
        self._model = open_model(thing)
        self.name = self._model.name
        self._is_wide = jax.enable_x64.value

    @contextmanager
    def _running(self, inputs: Arrays) -> Iterator[None]:
        """It runs in as many bits as its owner runs it in. JAX's random numbers depend on that."""
        is_wide = self._is_wide or any(x.dtype == dtypes.F64 for x in inputs.values())
        with blaming(self.name), jax.enable_x64(is_wide):
            yield

    def _run(self, floats: Arrays, inputs: Arrays) -> dict[str, Any]:
        return named(self._model.run(floats, inputs))

    def __call__(self, inputs: Arrays) -> Arrays:
        with self._running(inputs):
            outputs = self._run({}, {name: jnp.asarray(x) for name, x in inputs.items()})
        if not outputs:
            raise EshkolError("reference", f"{self.name} returns no array")
        return outputs

    def weights(self) -> Arrays:
        return {name: x for name, x in self._model.leaves.items() if _is_float(x)}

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
