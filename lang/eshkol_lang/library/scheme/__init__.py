"""The procedures and forms of Scheme that are written in Python.

A name that starts with `%` is for the files in `esk` alone.
"""

from typing import Any

from eshkol_lang.evaluator import libraries
from eshkol_lang.library.scheme import (
    bytevectors,
    characters,
    control,
    definitions,
    equivalence,
    evaluation,
    files,
    formatting,
    lists,
    matching,
    numbers,
    parameters,
    ports,
    promises,
    reflection,
    symbolic,
    system,
    tables,
    text,
    vectors,
)

VALUES: dict[str, Any] = {
    **definitions.FORMS,
    **libraries.FORMS,
    **matching.FORMS,
    **symbolic.FORMS,
    **bytevectors.library,
    **characters.library,
    **control.library,
    **equivalence.library,
    **evaluation.library,
    **files.library,
    **formatting.library,
    **lists.library,
    **numbers.library,
    **parameters.library,
    **ports.library,
    **promises.library,
    **reflection.library,
    **system.library,
    **tables.library,
    **text.library,
    **vectors.library,
}

_CORE = {
    "": (
        *("alist", "functional", "io", "list", "numeric_extras"),
        *("reflection", "sexp", "streams", "strings"),
    ),
    "control/": ("trampoline",),
    "functional/": ("compose", "curry", "flip"),
    "list/": (
        *("compound", "convert", "generate", "higher_order"),
        *("query", "search", "sort", "transform"),
    ),
    "logic/": ("boolean", "predicates", "types"),
    "operators/": ("arithmetic", "compare"),
}

PRELOADED_MODULES: tuple[str, ...] = (
    "stdlib",
    *(f"core/{folder}{name}" for folder, names in _CORE.items() for name in names),
)
"""Modules of the public compiler whose names every file has anyway."""
