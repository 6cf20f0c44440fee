"""Differentiation and `vmap` on abstract tensors, as when a gradient is exported.

The function is recorded with its sizes free, and replayed for JAX to transform, on JAX's own
symbolic sizes. The resulting jaxpr is then lowered to calls of ops, which the handler sees.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.inference import abstracted, infer
from eshkol_lang.tensors import failures, rules, tagged
from eshkol_lang.tensors.abstract import Abstract, as_abstract
from eshkol_lang.tensors.op import Call, compute, current_handler, handling
from eshkol_lang.tensors.sizes import Dim, Size
from eshkol_lang.transforms.lowering.jaxprs import Lowering
from eshkol_lang.transforms.lowering.symbols import Symbols

Run = Callable[[list[Any]], list[Any]]
"""Eshkol code from arrays to arrays."""

Transformation = Callable[..., tuple[Any, Any]]
"""Takes `f`, its list of arrays and any more, and returns arrays and `f`'s second result."""


class _Recording:
    """The calls that depend on `inputs`. Any other goes to the handler outside."""

    def __init__(self, run: Run, inputs: list[Abstract]) -> None:
        self.inputs, self._inside, self._outer = inputs, set(inputs), current_handler()
        self.calls: list[tuple[Call, list[Abstract]]] = []
        self.equations: list[tuple[Dim, Dim]] = []
        with places.tracing("exported"), handling(self._handle), rules.noting(self.equations):
            self.outputs = [as_abstract(output) for output in run(inputs)]
        read = [*(x for call, _ in self.calls for _, x in call.tensors()), *self.outputs]
        self.captured = list(dict.fromkeys(x for x in read if x not in self._inside))

    def _handle(self, call: Call) -> Any:
        call = abstracted(call)
        if self._inside.isdisjoint(tensor for _, tensor in call.tensors()):
            return self._outer(call)
        result = infer(call)
        if isinstance(result, int | Size):
            raise places.stop("a size depends on a variable of")
        self.calls.append((call, result if isinstance(result, list) else [result]))
        self._inside.update(self.calls[-1][1])
        return result

    def replay(self, symbols: Symbols, captured: list[Any], arrays: list[Any]) -> list[Any]:
        values = dict(zip([*self.captured, *self.inputs], [*captured, *arrays], strict=True))
        for call, results in self.calls:
            given = call.map_tensors(lambda _, tensor: values[tensor])
            arguments = {name: symbols.to_jax(value) for name, value in given.arguments.items()}
            computed = compute(Call(call.op, arguments))
            values.update(zip(results, jax.tree.leaves(computed), strict=True))
        return [values[output] for output in self.outputs]


def as_simpler_ops(call: Call) -> Any:
    """Return the result of `call`, made by the ops that its JAX function comes down to."""

    def run(tensors: list[Any]) -> list[Any]:
        supply = iter(tensors)
        return jax.tree.leaves(current_handler()(call.map_tensors(lambda *_: next(supply))))

    results = lowered(lambda f, xs: f(xs), run, [tensor for _, tensor in call.tensors()], ())
    return results if isinstance(call.result_type(), list) else results[0]


def lowered(
    how: Transformation,
    run: Run,
    inputs: Sequence[Any],
    extras: Sequence[Any],
    examples: list[Abstract] | None = None,
) -> Any:
    """Return the abstract tensors that `how` makes of `run`, which sees the like of `examples`."""
    if tagged.owners():
        raise places.stop("reverse-mode meets gradient or vmap in", "use gradient in its place")
    recording = _Recording(run, examples or [Abstract(x.dtype, x.shape) for x in inputs])
    operands, layout = jax.tree.flatten((recording.captured, list(inputs), *extras))
    batch = [(inputs[0].shape[0], x.shape[0]) for x in inputs] if examples else []
    settings = [tuple(call.arguments.values()) for call, _ in recording.calls]
    symbols = Symbols(([x.shape for x in operands], settings), [*recording.equations, *batch])

    def transformed(*arrays: Any) -> Any:
        captured, *rest = jax.tree.unflatten(layout, arrays)

        def f(xs: list[Any]) -> tuple[list[Any], None]:
            outputs, _ = failures.collect(lambda: recording.replay(symbols, captured, xs))
            return outputs, None  # The runtime makes its own checks.

        return how(f, *rest)[0]

    types = [jax.ShapeDtypeStruct(symbols.to_jax(tuple(x.shape)), x.dtype) for x in operands]
    try:
        jaxpr, shapes = jax.make_jaxpr(transformed, return_shape=True)(*types)
    except EshkolError:
        raise
    except Exception as error:  # JAX objects to a free size in many ways.
        if not symbols:
            raise
        raise EshkolError(
            "unsupported",
            f"this cannot be transformed with its sizes free: {symbols.renamed(str(error))}",
            hint="give sizes that must be equal one name, or fix them",
        ) from None
    results = Lowering(symbols).evaluate(jaxpr, [*map(as_abstract, operands)])
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def by_types(how: Transformation, run: Run, inputs: Sequence[Any], extras: Sequence[Any]) -> Any:
    """Return abstract tensors of the types that `how` makes of `run`, and differentiate nothing.

    JAX sees a function that gives zeros, and for each free size a number that no fixed one is.
    """
    outputs = run([Abstract(x.dtype, x.shape) for x in inputs])
    given = [list(inputs), *extras]
    every = [size for x in (*jax.tree.leaves(given), *outputs) for size in x.shape]
    unused = (number for number in itertools.count(2) if number not in every)
    numbers = {size: next(unused) for size in dict.fromkeys(every) if isinstance(size, Size)}
    sizes = {number: size for size, number in numbers.items()}

    def fixed(x: Any) -> Any:
        return jax.ShapeDtypeStruct(tuple(numbers.get(size, size) for size in x.shape), x.dtype)

    def zeros(_: list[Any]) -> tuple[list[Any], None]:
        return [jnp.zeros(x.shape, x.dtype) for x in map(fixed, outputs)], None

    try:
        found = jax.eval_shape(lambda *xs: how(zeros, *xs)[0], *jax.tree.map(fixed, given))
    except (TypeError, ValueError):
        raise places.stop("a direction has sizes that may differ from its point's in") from None
    return jax.tree.map(lambda x: Abstract(x.dtype, tuple(sizes.get(n, n) for n in x.shape)), found)
