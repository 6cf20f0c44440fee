"""A function in a C library as an op, which compiled code calls back to the host for."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array, Operand, Unfit, operand
from eshkol_qllm.abi import SharedLibrary, described, require_passable
from eshkol_qllm.signatures import Signature

Types = tuple[Any, ...]

_one_at_a_time = threading.Lock()  # XLA may call from several threads, and C need not allow that.


class CFunction:
    def __init__(
        self, name: str, library: SharedLibrary, symbol: str, signature: Signature
    ) -> None:
        self._name, self._signature, self._symbol = name, signature, symbol
        entry = library.entry(symbol, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
        self._entry = partial(entry)  # A ctypes function has no hash, which `jit` needs.

        def function(tensors: Sequence[Operand], /) -> Array:
            return self._compute(tensors)

        self._op = op(name, rule=self._rule, domain="anything")(function)
        self._op.is_foreign = True

    def __call__(self, arguments: Sequence[Any]) -> Any:
        return self._op(self._signature.arrays(self._name, [*map(self._operand, arguments)]))

    def _operand(self, value: Any) -> Any:
        try:
            return operand(value)
        except Unfit:
            message = f"{self._name} takes tensors and numbers, got {mention(value)}"
            raise EshkolError("wrong-type", message) from None

    def _rule(self, tensors: Sequence[Any]) -> TensorType:
        leading, _, one = self._signature.layout(tensors)
        return TensorType(dtypes.in_effect(one.dtype), (*leading, *one.shape))

    def _compute(self, tensors: Sequence[Array]) -> Array:
        leading, types, one = self._signature.layout(tensors)
        for each in (*types, one):
            require_passable(each, f"a tensor of {self._name}")
        pairs = zip(tensors, types, strict=True)
        operands = [jnp.broadcast_to(x, (*leading, *each.shape)) for x, each in pairs]

        def call(*arrays: Array) -> tuple[Array, Array]:
            return _call_back(self._entry, types, one, *arrays)

        guarded = jax.custom_jvp(call)
        guarded.defjvp(self._refuse_gradient)
        result, status = guarded(*operands)
        failures.require(status == 0, status, "c", f"the C function {self._symbol} returned {{}}")
        return result.astype(dtypes.in_effect(one.dtype))

    def _refuse_gradient(self, *_: Any) -> Any:
        message = f"{self._name} is a C function, and has no gradient"
        hint = f"give it one with (xla/defvjp {self._name} (lambda (argument … g) […]))"
        raise EshkolError("not-differentiable", message, hint=hint)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _call_back(entry: Any, types: Types, one: Any, *operands: Array) -> tuple[Array, Array]:
    """Tensors travel as bytes: XLA's threads lack our x64 setting, and would narrow them."""
    *sent, returned = (np.dtype(jax.dtypes.canonicalize_dtype(t.dtype)) for t in (*types, one))
    leading = operands[0].shape[: operands[0].ndim - len(types[0].shape)]
    rows = (
        x.astype(dtype).reshape(*leading, math.prod(each.shape)).view("u1")
        for x, dtype, each in zip(operands, sent, types, strict=True)
    )

    def on_host(*rows: Any) -> tuple[np.ndarray, np.ndarray]:
        lanes = rows[0].shape[:-1]  # With those of any vmap.
        inputs = [
            np.array(row).view(dtype).reshape((*lanes, *each.shape)).astype(each.dtype)
            for row, dtype, each in zip(rows, sent, types, strict=True)
        ]
        output, status = _call_for_each(entry, lanes, inputs, one)
        if dtypes.is_integer(returned) and (output.astype(returned) != output).any():
            status[...] = -1  # With x64 off, it does not fit.
        return output.astype(returned).reshape(*lanes, math.prod(one.shape)).view("u1"), status

    size = math.prod(one.shape) * returned.itemsize
    results = jax.ShapeDtypeStruct((*leading, size), "u1"), jax.ShapeDtypeStruct(leading, "i4")
    content, status = jax.pure_callback(on_host, results, *rows, vmap_method="broadcast_all")
    return content.view(returned).reshape((*leading, *one.shape)), status


def _call_for_each(
    entry: Any, lanes: tuple[int, ...], inputs: list[np.ndarray], one: Any
) -> tuple[np.ndarray, np.ndarray]:
    blank = np.nan if dtypes.is_inexact(one.dtype) else 0  # What C leaves unwritten is no result.
    output, status = np.full((*lanes, *one.shape), blank, one.dtype), np.zeros(lanes, "i4")
    with _one_at_a_time:
        for at in np.ndindex(lanes):
            arguments = described([("input", x[*at, ...]) for x in inputs])
            status[at] = entry(arguments, len(inputs), described([("output", output[*at, ...])]))
    return output, status
