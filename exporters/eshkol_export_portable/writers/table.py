"""The table of writers. One takes an op's result and arguments, and returns the result's term."""

from __future__ import annotations

from collections.abc import Callable

from eshkol_export_portable.terms import Term
from eshkol_lang.tensors.op import Op

Writer = Callable[..., Term]
WRITERS: dict[Op, Writer] = {}


def writes(*ops: Op) -> Callable[[Writer], Writer]:
    def add(writer: Writer) -> Writer:
        WRITERS.update(dict.fromkeys(ops, writer))
        return writer

    return add
