"""The modules that come with the language."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib import resources
from importlib.resources.abc import Traversable
from typing import Any

from eshkol_lang.errors import Source
from eshkol_lang.evaluator import macros, modules, special
from eshkol_lang.evaluator.procedures import OpProcedure
from eshkol_lang.evaluator.scope import Binding, Cell, Module
from eshkol_lang.library import (
    arithmetic,
    control,
    differentiation,
    equivalence,
    lists,
    ports,
    records,
    staging,
    tensors,
    text,
    weights,
)
from eshkol_lang.syntax.reader import decode
from eshkol_lang.tensors.op import Op


class BuiltinModule:
    """An Eshkol module made of ops, other values by name, and a file of Eshkol that sees both.

    It exports what the file provides, or else every name that does not start with `%`.
    """

    def __init__(
        self,
        *,
        ops: Iterable[Op] = (),
        values: Mapping[str, Any] | None = None,
        file: Traversable | None = None,
    ) -> None:
        self.values = {op.name: OpProcedure(op) for op in ops} | dict(values or {})
        self.file = file
        self.exports: dict[str, Binding] | None = None

    def source(self) -> Source:
        if self.file is None:
            return Source("<built in>", "", library=True)
        return Source(self.file.name, decode(self.file.name, self.file.read_bytes()).text, True)

    def install(self, module: Module) -> None:
        for name, value in self.values.items():
            module.own[name] = value if isinstance(value, Binding) else Cell(name, module, value)


def _file(name: str) -> Traversable:
    return resources.files("eshkol_lang") / "esk" / f"{name}.esk"


BASE = BuiltinModule(
    values={
        **special.FORMS,
        **macros.FORMS,
        **modules.FORMS,
        **arithmetic.library,
        **control.library,
        **differentiation.library,
        **equivalence.library,
        **lists.library,
        **ports.library,
        **records.library,
        **text.library,
    },
    file=_file("base"),
)

MODULES = {
    "eshkol/xla": BuiltinModule(
        ops=tensors.OPS, values={**tensors.library, **staging.library, **weights.FORMS}
    ),
    "eshkol/losses": BuiltinModule(file=_file("losses")),
}
