"""StableHLO modules, whose `main` has the names of a model's inputs and outputs as attributes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

_NAME, _BYTECODE = "eshkol.name", b"ML\xefR"


@contextmanager
def opened(content: bytes) -> Iterator[Any]:
    with make_ir_context() as context, ir.Location.unknown():
        if content.startswith(_BYTECODE):
            yield stablehlo.deserialize_portable_artifact(context, content)
        else:
            yield ir.Module.parse(content.decode("utf-8-sig"))


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def name_ends(module: Any, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for attribute, names in (("arg_attrs", inputs), ("res_attrs", outputs)):
        named = [ir.DictAttr.get({_NAME: ir.StringAttr.get(name)}) for name in names]
        main_of(module).attributes[attribute] = ir.ArrayAttr.get(named)


def names_of_ends(module: Any) -> tuple[list[str], list[str]]:
    attributes = main_of(module).attributes
    inputs, outputs = (
        [each[_NAME].value for each in attributes[key]] if key in attributes else []
        for key in ("arg_attrs", "res_attrs")
    )
    return inputs, outputs
