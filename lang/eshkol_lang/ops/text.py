"""Tensors of strings: the module `eshkol/text`.

Their dtype is `str`. The ordinary ops compare and rearrange them, and `cast` reads and writes
numbers. Code that takes or makes one is interpreted.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.extras import needing
from eshkol_lang.tensors import dtypes, rules, sizes, strings
from eshkol_lang.tensors.abstract import Abstract, TensorType, known_elements
from eshkol_lang.tensors.op import op as core_op
from eshkol_lang.tensors.parameters import Array, Operand
from eshkol_lang.tensors.sizes import Shape

op = partial(core_op, module="eshkol/text")


def _shape(x: Abstract) -> Shape:
    rules.require(x.dtype == dtypes.STRING, "needs a tensor of strings")
    return x.shape


def _padded(rows: Sequence[Sequence[str]], shape: Sequence[int], padding: str) -> np.ndarray:
    width = max(map(len, rows), default=0)
    filled = [[*row, *[padding] * (width - len(row))] for row in rows]
    return np.array(filled, dtypes.STRING).reshape(*shape, width)


@cache
def _compiled(pattern: str, *, is_longest: bool = False) -> Any:
    with needing("eshkol-port[text]"):
        import re2
    options = re2.Options()
    options.log_errors, options.longest_match = False, is_longest
    try:
        return re2.compile(pattern, options)
    except re2.error:
        raise EshkolError("invalid-value", f"{pattern!r} is no RE2 pattern") from None


@op("join-strings", rule=lambda a, b: TensorType(a.dtype, rules.broadcast(_shape(a), _shape(b))))
def join_strings(a: Operand, b: Operand, /) -> Any:
    """Each of `a` followed by its counterpart in `b`."""
    return strings.each(operator.add, dtypes.STRING, a, b)


@op("full-match?", rule=lambda x, pattern: TensorType(dtypes.BOOL, _shape(x)))
def is_full_match(x: Operand, pattern: str, /) -> Any:
    """Whether the whole of each string matches a pattern in RE2's syntax."""
    return strings.each(lambda text: bool(_compiled(pattern).fullmatch(text)), dtypes.BOOL, x)


def _pieces(x: Abstract, **_: Any) -> TensorType:
    return TensorType(x.dtype, (*_shape(x), sizes.variable()))


def _counted_pieces(x: Abstract, **_: Any) -> list[TensorType]:
    return [_pieces(x), TensorType(dtypes.in_effect(dtypes.I64), x.shape)]


@op("split-strings", rule=_counted_pieces)
def split_strings(x: Operand, delimiter: str = "", /, *, most_cuts: int | None = None) -> list[Any]:
    """A list of each string's pieces, padded with "" along a new last axis, and their counts.

    Without a `delimiter`, the pieces are what lies between runs of spaces.
    """
    cuts = -1 if most_cuts is None else most_cuts
    rows = [_cut(text, delimiter, cuts) for text in x.ravel().tolist()]
    counts = np.array(list(map(len, rows)), dtypes.in_effect(dtypes.I64)).reshape(x.shape)
    return [_padded(rows, x.shape, ""), counts]


def _cut(text: str, delimiter: str, cuts: int) -> list[str]:
    if delimiter:
        return text.split(delimiter, cuts) if text else []
    return text.strip().split(None, cuts)


@op("tokenize", rule=_pieces)
def tokenize(
    x: Operand,
    /,
    *,
    pattern: str | None = None,
    separators: Sequence[str] = (),
    shortest: int = 1,
    padding: str = "",
) -> Any:
    """Each string's tokens along a new last axis, filled up with `padding`.

    A token is a longest match of `pattern`, or else what lies between the patterns `separators`,
    or with neither a character. One of fewer than `shortest` characters is left out.
    """
    rows = [_tokens(text, pattern, separators, shortest) for text in x.ravel().tolist()]
    return _padded(rows, x.shape, padding)


def _tokens(text: str, pattern: str | None, separators: Sequence[str], shortest: int) -> list[str]:
    if pattern is None:
        tokens = [text] if separators else list(text)
        for separator in separators:
            tokens = [piece for token in tokens for piece in _between(token, separator)]
        return [token for token in tokens if len(token) >= shortest]
    tokens, start = [], 0
    while start < len(text) and (match := _compiled(pattern, is_longest=True).search(text, start)):
        is_kept = len(match[0]) >= max(shortest, 1)
        tokens += [match[0]] * is_kept
        start = match.end() if is_kept else match.start() + 1
    return tokens


def _between(text: str, separator: str) -> list[str]:
    spans = [match.span() for match in _compiled(separator, is_longest=True).finditer(text)]
    edges = [0, *(edge for span in spans for edge in span), len(text)]
    return [text[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _filtered(x: Abstract, stop_words: Sequence[str], **_: Any) -> TensorType:
    is_row = len(shape := _shape(x)) == 1 or (x.ndim == 2 and not sizes.differ(shape[0], 1))
    rules.require(is_row, "needs a vector of strings, or a matrix of one row")
    length = sizes.variable() if stop_words else shape[-1]
    return TensorType(x.dtype, (*shape[:-1], length))


@op("normalize-strings", rule=_filtered)
def normalize_strings(
    x: Operand,
    /,
    *,
    case: Literal["same", "lower", "upper"] = "same",
    stop_words: Sequence[str] = (),
    match_case: bool = False,
) -> Any:
    """A row of strings without the `stop-words`, and in another `case`. If none is left, one ""."""
    folded = partial(_in_case, "same" if match_case else "lower")
    unwanted = set(map(folded, stop_words))
    kept = [_in_case(case, text) for text in x.ravel().tolist() if folded(text) not in unwanted]
    return np.array(kept or [""] * bool(stop_words), dtypes.STRING).reshape(*x.shape[:-1], -1)


def _in_case(case: str, text: str) -> str:
    """Each character changes by itself, into one character, as in C."""
    if case == "same":
        return text
    if case == "lower":
        return "".join(character.lower()[0] for character in text)
    return "".join(new if len(new := old.upper()) == 1 else old for old in text)


def _counts(x: Abstract, grams: Sequence[Sequence[Any]], skips: int) -> TensorType:
    rules.require(x.ndim in (1, 2), "needs a row of tokens, or a matrix of rows")
    kinds = {isinstance(token, str) for gram in grams for token in gram}
    is_text = x.dtype == dtypes.STRING
    fits = kinds <= {is_text} and (is_text or dtypes.is_integer(x.dtype))
    rules.require(fits, "needs tokens and n-grams that are all strings, or all integers")
    return TensorType(dtypes.in_effect(dtypes.F32), (*x.shape[:-1], len(grams)))


@op("count-ngrams", rule=_counts)
def count_ngrams(x: Operand, grams: Sequence[Sequence[int | str]], /, *, skips: int = 0) -> Array:
    """How often each of `grams` is in each row, with equal gaps of up to `skips` tokens."""
    lengths = set(map(len, grams)) - {0}

    def counted(row: list[Any]) -> list[int]:
        found = Counter(
            tuple(row[start : start + length * step : step])
            for length in lengths
            for step in range(1, 2 + skips * (length > 1))
            for start in range(len(row) - (length - 1) * step)
        )
        return [found[tuple(gram)] for gram in grams]

    counts = [counted(row) for row in np.atleast_2d(known_elements(x)).tolist()]
    return np.array(counts, dtypes.in_effect(dtypes.F32)).reshape(*x.shape[:-1], len(grams))  # type: ignore[return-value]
