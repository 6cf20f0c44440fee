"""Products of matrices."""

from __future__ import annotations

import re
from collections.abc import Sequence

import jax.numpy as jnp

from eshkol_lang.tensors import rules, sizes
from eshkol_lang.tensors.abstract import Abstract, TensorType
from eshkol_lang.tensors.op import op
from eshkol_lang.tensors.parameters import Array
from eshkol_lang.tensors.sizes import Dim, Shape

_TERM = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_EQUATION = re.compile(rf"({_TERM}(?:,{_TERM})*)(?:->({_TERM}))?")


def _multiplied(a: Abstract, b: Abstract) -> TensorType:
    rules.require(a.ndim and b.ndim, "needs tensors of rank 1 or more")
    transposed = b.ndim > 1 and a.shape[-1] == b.shape[-1]
    hint = "the second operand looks transposed; try (transpose …) on it" if transposed else None
    rules.unify(a.shape[-1], b.shape[max(-2, -b.ndim)], "inner sizes", hint)
    batch = rules.broadcast(a.shape[:-2], b.shape[:-2])
    return TensorType(a.dtype, (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())))


@op("matmul", rule=_multiplied, domain="numbers", takes_complex=True)
def matmul(a: Array, b: Array, /) -> Array:
    """The matrix product over the last two axes. Those before them broadcast.

    A vector counts as a row on the left and a column on the right, and that axis is dropped.
    """
    return jnp.matmul(a, b)


def _affine(x: Abstract, weight: Abstract, bias: Abstract | None) -> TensorType:
    rules.require(weight.ndim == 2, "needs a weight of shape [in out]")
    result = _multiplied(x, weight)
    rules.stretches_to(bias, result.shape[-1:], "bias")
    return result


@op("linear", rule=_affine, fields={"weight": "weight", "bias": "bias"})
def linear(x: Array, weight: Array, bias: Array | None = None, /) -> Array:
    """`x` times `weight`, which is `[in out]`, plus `bias`."""
    y = jnp.matmul(x, weight)
    return y if bias is None else y + bias


def _contracted(equation: str, tensors: Sequence[Abstract]) -> TensorType:
    parsed = _EQUATION.fullmatch(equation.replace(" ", ""))
    if parsed is None or parsed[1].count(",") + 1 != len(tensors):
        raise rules.Mismatch(f'cannot apply "{equation}" to {len(tensors)} tensors')
    lengths: dict[str, Dim] = {}
    batch: Shape = ()
    for term, tensor in zip(parsed[1].split(","), tensors, strict=True):
        before, dots, after = term.partition("...")
        spare = tensor.ndim - len(before + after)
        rules.require(spare >= 0 if dots else spare == 0, f'cannot read "{term}" at that rank')
        batch = rules.broadcast(batch, tensor.shape[len(before) :][:spare])
        named = (*tensor.shape[: len(before)], *tensor.shape[len(before) + spare :])
        for letter, size in zip(before + after, named, strict=True):
            joined = sizes.broadcast(lengths.get(letter, size), size)
            if joined is None:
                raise rules.Mismatch(f"got {lengths[letter]} and {size} for {letter}")
            lengths[letter] = joined
    once = "".join(sorted(letter for letter in lengths if parsed[1].count(letter) == 1))
    before, dots, after = ("..." + once if parsed[2] is None else parsed[2]).partition("...")
    letters = before + after
    rules.require(len(set(letters) & lengths.keys()) == len(letters), f'cannot give "{letters}"')
    shape = (*map(lengths.__getitem__, before), *(batch if dots else ()))
    return TensorType(tensors[0].dtype, (*shape, *map(lengths.__getitem__, after)))


@op("einsum", rule=_contracted, domain="numbers", takes_complex=True)
def einsum(equation: str, tensors: Sequence[Array], /) -> Array:
    """The sum of products that `equation` describes in Einstein's notation."""
    return jnp.einsum(equation, *tensors).astype(tensors[0].dtype)
