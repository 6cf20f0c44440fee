"""Calling a user's Python model: how it takes its inputs, gives its outputs, and fails."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from eshkol_lang.errors import EshkolError


def call(function: Callable[..., Any], like: Any, inputs: Mapping[str, Any], *first: Any) -> Any:
    """Pass the inputs by name if the signature of `like` has them all, and else in their order."""
    if goes_by_name(like, inputs):
        return function(*first, **inputs)
    return function(*first, *inputs.values())


def parameters(like: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(like).parameters.values())
    except (TypeError, ValueError):
        return []


def goes_by_name(like: Any, names: Collection[str]) -> bool:
    found = parameters(like)
    keywords = {each.name for each in found if each.kind != each.POSITIONAL_ONLY}
    takes_only_keywords = [each.kind for each in found] == [inspect.Parameter.VAR_KEYWORD]
    return takes_only_keywords or keywords.issuperset(names)


def named(result: Any, path: str = "") -> dict[str, Any]:
    """Return the tensors in a result by their keys and positions."""
    if isinstance(result, Mapping | list | tuple):
        keys = (
            result
            if isinstance(result, Mapping)
            else getattr(result, "_fields", range(len(result)))
        )
        parts = result.values() if isinstance(result, Mapping) else result
        pairs = zip(keys, parts, strict=True)
        return {
            n: x
            for key, part in pairs
            for n, x in named(part, f"{path}.{key}" if path else str(key)).items()
        }
    return {path or "0": result} if hasattr(result, "shape") else {}


@contextmanager
def blaming(name: str, code: str = "reference") -> Iterator[None]:
    try:
        yield
    except EshkolError:
        raise
    except Exception as error:  # It is the user's code, and may raise anything.
        first_line = str(error).strip().partition("\n")[0]
        raise EshkolError(code, f"{name} raises {type(error).__name__}: {first_line}") from None
