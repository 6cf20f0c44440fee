"""Strings to try a model on: the ones that it knows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eshkol_lang.graph.graph import Graph
from eshkol_lang.ops import text
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract

_PLAIN_WORDS = ("1", "-2.5", "30")
_WORDS_IN_A_TEXT = 6


def draw(
    graph: Graph | None, name: str, shape: Sequence[int], random: np.random.Generator
) -> np.ndarray:
    """Return words that the input `name` is compared with, or texts of them if it is cut up."""
    reached = {graph.inputs[name]} if graph and name in graph.inputs else set()
    words, is_text = set[str](), False
    for node in graph.nodes if graph else ():
        if not reached.isdisjoint(node.operands):
            reached.update(x for x in node.tensors if x.dtype == dtypes.STRING)
            is_text |= node.op in (text.tokenize, text.split_strings)
            is_lookup = node.op is text.count_ngrams
            words.update(_strings(node.call["grams"] if is_lookup else tuple(node.operands[:2])))
    count = _WORDS_IN_A_TEXT if is_text else 1
    chosen = random.choice(np.array(sorted(words) or _PLAIN_WORDS, object), (*shape, count))
    return np.array([*map(" ".join, chosen.reshape(-1, count))], dtypes.STRING).reshape(shape)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, Abstract) and value.dtype == dtypes.STRING and value.content is not None:
        value = tuple(value.content.flat)
    if isinstance(value, tuple):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
