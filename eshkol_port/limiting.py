"""`limits`: the caller's own bounds on what a file may ask for."""

from __future__ import annotations

from contextlib import AbstractContextManager

from eshkol_lang import limits as known
from eshkol_lang.errors import EshkolError, did_you_mean, listing
from eshkol_port._arguments import whole_number


def limits(**values: int) -> AbstractContextManager[None]:
    """Return a context in which the named limits have other values, as `--limit` gives them.

    They are `nodes`, `nesting`, `tensor`, `unpacked`, `macros` and `steps`.
    """
    for name in values.keys() - known.BY_NAME.keys():
        hint = did_you_mean(name, known.BY_NAME) or f"choose from {listing(known.BY_NAME)}"
        raise EshkolError("usage", f"there is no limit named {name}", hint=hint)
    return known.chosen({n: whole_number(f"the limit {n}", x, 1) for n, x in values.items()})
