"""What a dot reads from an object of Python, and what to say when there is no such thing."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from eshkol_lang.errors import EshkolError, did_you_mean


def attribute(thing: Any, name: str, owner: str) -> Any:
    """Digits are a position, and `-` stands for `_`. A mapping's keys follow its attributes."""
    if name.isascii() and name.isdigit():
        return thing[int(name)]
    try:
        return getattr(thing, name.replace("-", "_"))
    except AttributeError as error:
        if isinstance(thing, Mapping) and name in thing:
            return thing[name]
        if error.name not in (None, name.replace("-", "_")):  # A property has failed inside.
            raise
    hint = _as_method(thing, name, owner) or did_you_mean(name, dir(thing))
    raise EshkolError("no-such-field", f"{owner} has no attribute {name}", hint=hint)


def _as_method(module: Any, name: str, owner: str) -> str | None:
    """`np.tolist` is no function, but `np.ndarray.tolist` is."""
    members = vars(module).items() if inspect.ismodule(module) else ()
    classes = {n: x for n, x in members if inspect.isclass(x) and name in dir(x) and n[0] != "_"}
    roots = [n for n, x in classes.items() if not any(b in classes.values() for b in x.__bases__)]
    if not roots:
        return None
    likeliest = max(roots, key=lambda each: len(dir(classes[each])))
    return f"it is a method of {likeliest}: write ({owner}.{likeliest}.{name} x …)"
