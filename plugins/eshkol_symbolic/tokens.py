"""Formulas as tensors: each node in turn, a call before its operands."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any

import numpy as np

from eshkol_port.plugin import EshkolError, Symbol
from eshkol_symbolic.terms import Term, shown

# Trained encoders depend on these ids. 0 is padding, and 1 is any number.
_KNOWN = (
    "+ - * / expt square sqrt exp log erf sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh sigmoid abs relu max min if lambda and or not < <= > >= = "
    "a b c d e f g h i j k l m n o p q r s t u v w x y z"
)
_IDS = {name: number for number, name in enumerate(_KNOWN.split(), 2)}
VOCABULARY = 256


def _id_of(name: str) -> int:
    """Any other name shares the remaining ids by its hash."""
    first = len(_IDS) + 2
    return _IDS.get(name) or first + zlib.crc32(name.encode()) % (VOCABULARY - first)


def _nodes(term: Term, depth: int = 0) -> Iterator[tuple[int, float, int, int]]:
    """Yield the id of each node, its number, its count of operands, and its depth."""
    match term:
        case Symbol():
            yield _id_of(term), 0, 0, depth
        case Real():
            yield 1, float(term), 0, depth
        case ["lambda", list() as parameters, body]:
            yield from _nodes([Symbol("lambda"), *parameters, body], depth)
        case [Symbol() as name, *operands]:
            yield _id_of(name), 0, len(operands), depth
            for operand in operands:
                yield from _nodes(operand, depth + 1)
        case _:
            raise EshkolError("wrong-type", f"{shown(term)} is no formula")


def tokens_of(formulas: Sequence[Term], length: int) -> dict[str, Any]:
    """A `length` of 0 asks for the least power of two that holds them."""
    rows = [[*_nodes(each)] for each in formulas]
    longest = max(map(len, rows), default=1)
    if 0 != length < longest:
        raise EshkolError("out-of-range", f"a formula has {longest} nodes, but :length is {length}")
    table = np.zeros((len(rows), length or 1 << (longest - 1).bit_length(), 4))
    for row, nodes in zip(table, rows, strict=True):
        row[: len(nodes)] = nodes
    ids, numbers, counts, depths = np.moveaxis(table, -1, 0)
    positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
    measures = np.stack([np.arcsinh(numbers), counts, depths, positions], -1)
    return {"ids": ids.astype("int32"), "measures": measures.astype("float32")}
