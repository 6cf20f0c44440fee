"""Mixed precision: a handler of the tensor ops that computes products in a narrow float."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from eshkol_lang import ops
from eshkol_lang.data import List
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Handler
from eshkol_lang.effects.forms import handling_form
from eshkol_lang.effects.performing import Clause, Resumes
from eshkol_lang.effects.tensor_ops import TENSOR_OP, BoundOp
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, boxed
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.dtypes import F32, DType


class _Product(NamedTuple):
    """Its first `factors` operands are rounded, or all if that is None.

    It runs in the narrow dtype, unless it `has_state` or further floats. Those must stay wide: an
    attention bias of -1e9 is -inf in f16.
    """

    factors: int | None = None
    has_state: bool = False


_PRODUCTS = {
    **dict.fromkeys(("matmul", "linear", "einsum", "conv", "conv-transpose"), _Product()),
    **dict.fromkeys(("rnn", "gru", "lstm", "linear-attention"), _Product(3, has_state=True)),
    "attention": _Product(3),
    "deform-conv": _Product(2),
}


def _computed(op: BoundOp, arrays: Sequence[Any], dtype: DType) -> Any:
    product = _PRODUCTS.get(op.name)
    if product is None or dtype == F32 or len(arrays) < 2 or arrays[0].dtype != F32:
        return op.on(arrays)
    factors = [ops.cast(x, dtype) for x in arrays[: product.factors]]
    others = arrays[len(factors) :]
    if product.has_state or any(dtypes.is_float(x.dtype) for x in others):
        return op.on([*(ops.cast(x, F32) for x in factors), *others])
    return ops.cast(op.on([*factors, *others]), F32)


def _handler(dtype: DType) -> Handler:
    def clause(k: Frame, resume: Procedure, _: Any, op: BoundOp, operands: List) -> Step:
        # An op passes on to the outer handlers too, and only the innermost may decide.
        chosen = dtype if dtype == in_force() else F32
        return resume.enter([boxed(_computed(op, [x.array for x in operands], chosen))], k)

    taken = Clause(Control("with-precision", clause), Resumes.IN_TAIL_POSITION)
    return Handler("with-precision", {TENSOR_OP: taken})


_HANDLERS = {
    dtypes.BY_NAME[name]: _handler(dtypes.BY_NAME[name]) for name in ("bf16", "f16", "f32")
}


def in_force() -> DType:
    """Return the dtype of products here. It belongs in the key of any cache of traces."""
    installed = (entry.handler for entry in stack.everything())
    return next(
        (dtype for each in installed for dtype, own in _HANDLERS.items() if own is each), F32
    )


def _require(what: str, given: Any, allowed: Sequence[DType]) -> None:
    if not isinstance(given, DType) or given not in allowed:
        names = " or ".join(map(dtypes.name_of, allowed))
        message = f"with-precision does not support {mention(given)} as its {what}"
        raise EshkolError("wrong-type", message, hint=f"use {names}")


def _precision(dtype: Any, *, compute: Any = None, accumulate: Any = F32, master: Any = F32) -> Any:
    """`(with-precision dtype body …)` computes the body's products of `f32` in `bf16` or `f16`.

    Their results are `f32` again, and no other op changes. With `f32`, it exempts its body from an
    outer one. Before the body may stand `:compute dtype`, `:accumulate f32` and `:master f32`.
    """
    _require("dtype", dtype, [*_HANDLERS])
    _require(":compute", dtype if compute is None else compute, [dtype])
    _require(":accumulate", accumulate, [F32])
    _require(":master", master, [F32])
    return _HANDLERS[dtype]


def computing_in(dtype: DType) -> AbstractContextManager[None]:
    """Do what `with-precision` does, for the ops that are called inside.

    `jax.jit` does not know of it, so enter it inside the function that is compiled.
    """
    return stack.using(stack.Entry(stack.top.get(), _precision(dtype), None))


FORMS = {"with-precision": handling_form("with-precision", _precision, "dtype")}
