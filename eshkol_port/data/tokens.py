"""Sequences of tokens: from text, and into the arrays that a model takes."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import dtypes
from eshkol_port.data.table import IGNORED, TARGET, Columns, elements_of, is_ragged, ragged, refusal
from eshkol_port.model.inputs import Input

TOKENIZER_FILE = "tokenizer.json"

_IMPLIED = "mask", "type", "position"
_SHORTEST = 16
_TEXTS_AT_ONCE = 1000


class Roles:
    """The names of a model's inputs for token ids, their mask, their types and their positions."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        shapes = {x.name: x.pattern.shape for x in inputs if x.pattern and x.pattern.shape}
        rows = [x for x in inputs if len(shapes.get(x.name, ())) == 2]
        named = [next((x.name for x in rows if word in x.name.lower()), None) for word in _IMPLIED]
        self.ids = next((x.name for x in rows if x.name not in named and _is_whole(x)), None)
        self.mask, self.types, self.positions = (name if self.ids else None for name in named)
        self.implied = {self.mask, self.types, self.positions} - {None}
        length = shapes[self.ids][1] if self.ids else None
        self.fixed_length = length if isinstance(length, int) else None

    def padded(
        self, columns: Columns, shortest: int, longest: int, pad: int
    ) -> dict[str, np.ndarray]:
        """Return ragged columns in one of a few lengths, with the inputs that they imply."""
        lengths = np.array([*map(len, columns[str(self.ids)])])
        bucket = min(1 << (max(_SHORTEST, shortest, int(lengths.max())) - 1).bit_length(), longest)
        positions = np.arange(self.fixed_length or bucket)
        is_token = positions < lengths[:, None]
        implied = [is_token, 0 * is_token, positions * is_token]
        pairs = zip((self.mask, self.types, self.positions), implied, strict=True)
        arrays = {name: array for name, array in pairs if name}
        fillings = {self.ids: pad, TARGET: IGNORED}
        for name, column in columns.items():
            if is_ragged(column):
                elements = elements_of(column)
                filled = np.full(is_token.shape, fillings.get(name, 0), elements.dtype)
                filled[is_token], column = elements, filled
            arrays[name] = column
        return arrays


def _is_whole(given: Input) -> bool:
    return bool(given.pattern and given.pattern.dtype and dtypes.is_integer(given.pattern.dtype))


class Tokenizer:
    """A Hugging Face tokenizer, without the padding and the cutting that its file may ask for."""

    def __init__(self, name: str | os.PathLike[str], longest: int) -> None:
        self.longest, self._inner = longest, _open(os.fspath(name))
        self.pad = (self._inner.padding or {}).get("pad_id", 0)
        self._inner.no_padding()
        if longest <= self._inner.num_special_tokens_to_add(True):
            raise refusal(f"a length of {longest} leaves no room for text", "raise --max-length")

    def encoded(self, texts: Sequence[Any]) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the ids and the types of texts or of pairs of them, and how many were cut."""
        self._inner.enable_truncation(self.longest)
        ids, types, cut = [], [], 0
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            with _encoding():
                batch = self._inner.encode_batch(texts[start : start + _TEXTS_AT_ONCE])
            for each in batch:
                ids.append(np.array(each.ids, np.int32))
                types.append(np.array(each.type_ids, np.int8))
                cut += bool(each.overflowing)
        return ragged(ids), ragged(types), cut

    def windows(self, text: str) -> np.ndarray:
        """Return the tokens of a long text, cut into rows. Each starts where the last one ended."""
        self._inner.no_truncation()
        with _encoding():
            ids = np.array(self._inner.encode(text).ids, np.int32)
        starts = range(0, len(ids) - 1, self.longest - 1)
        return ragged(ids[start : start + self.longest] for start in starts)


@contextmanager
def _encoding() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # The library raises nothing narrower.
            raise
        message = f"the tokenizer cannot encode the text: {error}"
        raise refusal(message, "name the model's own tokenizer with --tokenizer") from None


def _open(name: str) -> Any:
    import tokenizers

    path = Path(name, TOKENIZER_FILE) if os.path.isdir(name) else Path(name)
    is_local = os.path.exists(path) or path.suffix == ".json"
    try:
        if is_local:
            return tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig"))
        return tokenizers.Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises nothing narrower.
        reason = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise EshkolError(
            "file",
            f"cannot open the tokenizer {path if is_local else name}: {reason}",
            hint=f"give a {TOKENIZER_FILE}, its folder, or a model's name on the Hugging Face hub",
        ) from None
