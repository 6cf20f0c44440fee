"""Matrix products."""

from __future__ import annotations

from functools import reduce
from typing import Any

from eshkol_lang import ops
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Emitter, reads, writes

writes(ops.matmul)(lambda out, a, b: out.node("MatMul", a, b))


@reads("MatMul")
def _read_matmul(a: Abstract, b: Abstract) -> Abstract:
    # In source, `matmul` of two vectors keeps one axis.
    return ops.einsum("i,i->", [a, b]) if a.ndim == b.ndim == 1 else ops.matmul(a, b)


reads("Einsum")(lambda *xs, equation: ops.einsum(equation, xs))
writes(ops.einsum)(lambda out, equation, tensors: out.node("Einsum", *tensors, equation=equation))


def scaled(x: Abstract, factor: float) -> Abstract:
    return x if factor == 1 else ops.multiply(x, factor)


@reads("Gemm")
def gemm(
    a: Abstract,
    b: Abstract,
    c: Abstract | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Abstract:
    rules.require(a.ndim and b.ndim == 2, "needs a matrix as its second input")
    transA = transA and a.ndim > 1
    product = ops.matmul(ops.transpose(a) if transA else a, ops.transpose(b) if transB else b)
    terms = [(product, alpha), *([] if c is None or beta == 0 else [(c, beta)])]
    if dtypes.is_integer(a.dtype):
        is_exact = all(float(factor).is_integer() for _, factor in terms)
        terms = [(x, int(n)) if is_exact else (ops.cast(x, dtypes.F64), n) for x, n in terms]
    return ops.cast(reduce(ops.add, (scaled(*term) for term in terms)), a.dtype)


@reads("GroupedMatMul", weights=(1, 3))
def _read_grouped(
    x: Abstract, weights: Abstract, groups: Abstract, bias: Abstract | None = None, *, transB: int
) -> Abstract:
    # Picking among every group's product takes less memory than a matrix for each row would.
    rules.require(groups.ndim == 2, "needs a matrix of group indices")
    products = ops.einsum("mk,gnk->mgn" if transB else "mk,gkn->mgn", [x, weights])
    products = ops.add(products, bias) if bias else products
    picks = ops.expand(ops.unsqueeze(groups, -1), [1, 1, products.shape[2]])
    return ops.take_along(products, picks, axis=1)


@writes(ops.linear)
def _write_linear(out: Emitter, x: Abstract, weight: Abstract, bias: Abstract | None) -> Any:
    if x.ndim == 2:
        stored = out.stored_transposed(weight)
        return out.node("Gemm", x, stored or weight, bias, transB=int(stored is not None))
    product = ops.matmul(x, weight)
    return product if bias is None else ops.add(product, bias)
