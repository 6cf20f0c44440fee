"""Strings."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from eshkol_lang import ops
from eshkol_lang.limits import check_unpacked
from eshkol_lang.ops import text
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_onnx_ops.table import Emitter, Unsupported, reads, stored, writes

_CASES = {"NONE": "same", "LOWER": "lower", "UPPER": "upper"}
# These change some letters' case by rules of their own.
_SPECIAL_LANGUAGES = ("az", "lt", "tr")

reads("StringConcat")(lambda a, b: text.join_strings(a, b))
writes(text.join_strings)(lambda out, a, b: out.node("StringConcat", a, b))
reads("RegexFullMatch")(lambda x, *, pattern: text.is_full_match(x, pattern))
writes(text.is_full_match)(lambda out, x, pattern: out.node("RegexFullMatch", x, pattern=pattern))

_BYTES_PER_COLUMN = 400  # An empty column too is a form in the source.


@reads("StringSplit")
def _read_split(x: Abstract, *, delimiter: str = "", maxsplit: int | None = None) -> Any:
    return text.split_strings(x, delimiter, most_cuts=maxsplit)


@writes(text.split_strings)
def _write_split(out: Emitter, x: Abstract, delimiter: str, most_cuts: int | None) -> Any:
    limit = {} if most_cuts is None else {"maxsplit": most_cuts}
    return out.node("StringSplit", x, delimiter=delimiter, outputs=2, **limit)


@reads("StringNormalizer")
def _read_normalizer(
    x: Abstract,
    *,
    case_change_action: str,
    is_case_sensitive: int,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Abstract:
    if case_change_action not in _CASES:
        raise Unsupported(f"case_change_action = {case_change_action}")
    if locale.lower().startswith(_SPECIAL_LANGUAGES):
        raise Unsupported(f"locale = {locale}")
    return text.normalize_strings(
        x, case=_CASES[case_change_action], stop_words=stopwords, match_case=bool(is_case_sensitive)
    )


@writes(text.normalize_strings)
def _write_normalizer(
    out: Emitter, x: Abstract, case: str, stop_words: Sequence[str], match_case: bool
) -> Any:
    words: dict[str, Any] = {"stopwords": stop_words} if stop_words else {}
    return out.node(
        "StringNormalizer",
        x,
        case_change_action=next(theirs for theirs, ours in _CASES.items() if ours == case),
        is_case_sensitive=int(match_case),
        **words,
    )


@reads("com.microsoft.Tokenizer")
def _read_tokenizer(
    x: Abstract,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str | None = None,
) -> Abstract:
    if mark:
        raise Unsupported("mark = 1")
    return text.tokenize(
        x,
        pattern=tokenexp,
        separators=[each for each in separators if each],
        shortest=mincharnum,
        padding=pad_value,
    )


@writes(text.tokenize)
def _write_tokenizer(
    out: Emitter,
    x: Abstract,
    pattern: str | None,
    separators: Sequence[str],
    shortest: int,
    padding: str,
) -> Any:
    """Only ONNX Runtime's own domain has this."""
    cut = {"separators": separators or [""]} if pattern is None else {"tokenexp": pattern}
    settings: dict[str, Any] = {"mark": 0, "mincharnum": shortest, "pad_value": padding}
    return out.node("com.microsoft.Tokenizer", x, **settings | cut)


@reads("TfIdfVectorizer")
def _read_tf_idf(
    x: Abstract,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Abstract:
    pool: Sequence[Any] = pool_strings or pool_int64s
    rules.require(all(0 <= n <= len(pool) for n in ngram_counts), "has counts beyond its pool")
    grams = [
        pool[start : start + length]
        for length, bounds in enumerate(pairwise([*ngram_counts, len(pool)]), 1)
        for start in range(*bounds, length)
    ]
    rules.require(grams and len(grams) == len(ngram_indexes), "needs an index for each n-gram")
    rules.require(min(ngram_indexes) >= 0, "has a negative index")
    check_unpacked("its table of n-grams", 8 * len(grams), _BYTES_PER_COLUMN * max(ngram_indexes))
    pairs = zip(ngram_indexes, grams, strict=True)
    counted = [(at, gram) for at, gram in pairs if min_gram_length <= len(gram) <= max_gram_length]
    if len(columns := dict(counted)) < len(counted):
        raise Unsupported("two n-grams with one index")
    if mode not in ("TF", "IDF", "TFIDF"):
        raise Unsupported(f"mode = {mode}")
    in_order = [columns.get(column, ()) for column in range(max(ngram_indexes) + 1)]
    counts = text.count_ngrams(x, in_order, skips=max_skip_count)
    counts = ops.minimum(counts, 1) if mode == "IDF" else counts
    if mode == "TF" or set(weights) <= {1}:
        return counts
    rules.require(len(weights) == len(grams), "needs a weight for each n-gram")
    by_column = np.ones(len(in_order), np.float32)
    for at, gram, weight in zip(ngram_indexes, grams, weights, strict=True):
        if in_order[at] is gram:
            by_column[at] = weight
    return ops.multiply(counts, stored("weights", by_column, "constant"))


@writes(text.count_ngrams)
def _write_ngrams(out: Emitter, x: Abstract, grams: Sequence[Sequence[Any]], skips: int) -> Any:
    columns = sorted((at for at, gram in enumerate(grams) if gram), key=lambda at: len(grams[at]))
    if not columns:
        return ops.full([*x.shape[:-1], len(grams)], np.float32(0))
    pool, longest = [token for at in columns for token in grams[at]], len(grams[columns[-1]])
    tokens = [sum(n for n in map(len, grams) if n == length) for length in range(longest)]
    is_text = x.dtype == dtypes.STRING
    pools: dict[str, Any] = {"pool_strings" if is_text else "pool_int64s": pool}
    counts = out.node(
        "TfIdfVectorizer",
        x if is_text else ops.cast(x, dtypes.I64),
        mode="TF",
        min_gram_length=1,
        max_gram_length=longest,
        max_skip_count=skips,
        ngram_counts=list(accumulate(tokens)),
        ngram_indexes=columns,
        **pools,
    )
    if unused := len(grams) - max(columns) - 1:
        return out.node("Pad", counts, out.sizes([*[0] * (2 * x.ndim - 1), unused]))
    return counts
