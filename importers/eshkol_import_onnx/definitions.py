"""Operators that the user or a plugin defines, and the advice on how to."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from eshkol_lang import places
from eshkol_lang.data import Keyword, List, Symbol, Tensor, Values, make_list
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.modules import exports
from eshkol_lang.evaluator.procedures import Closure, boxed
from eshkol_lang.interpreter import Interpreter, find_on_disk, read_file
from eshkol_lang.ops.inference import abstracted
from eshkol_lang.syntax.forms import Name
from eshkol_lang.syntax.layout import flat
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors.abstract import as_abstract
from eshkol_lang.tensors.op import XLA, Op
from eshkol_lang.transforms.recording import as_simpler_ops
from eshkol_onnx_ops.schemas import full_name, is_standard
from eshkol_onnx_ops.table import READERS, Reader
from eshkol_port import registry
from eshkol_port.porting.names import kebab

_PYTHON_TYPES = {
    ir.AttributeType.INT: "int",
    ir.AttributeType.FLOAT: "float",
    ir.AttributeType.STRING: "str",
    ir.AttributeType.INTS: "Sequence[int]",
    ir.AttributeType.FLOATS: "Sequence[float]",
    ir.AttributeType.STRINGS: "Sequence[str]",
}


def from_plugins(operators: Iterable[str]) -> dict[str, Reader]:
    """Return the readers that plugins have for any of `operators`."""
    plugins = registry.installed()
    offered = {entry.name for entry in plugins.all("operator")}.intersection(operators)
    return {name: _op_reader(name, plugins.find("operator", name).load()) for name in offered}


def _op_reader(name: str, op: Any) -> Reader:
    """An op that is in no module is spelled out, so that the port does without its plugin."""
    if not isinstance(op, Op):
        raise EshkolError("plugin", f"the operator {name} of a plugin must be made with @op")

    def read(*inputs: Any, **attributes: Any) -> Any:
        if op.module != XLA:
            return op(*inputs, **attributes)
        return as_simpler_ops(abstracted(op.bind(*inputs, **attributes)))

    read.__signature__ = inspect.signature(op.function)  # type: ignore[attr-defined]
    return Reader(1, read, {each: x for x in op.parameters for each in (x.removesuffix("_"), x)})


def from_file(path: Path, operators: Collection[str]) -> dict[str, Reader]:
    """Return the readers that an Eshkol file has for any of `operators`. It gets no authority."""
    module = Interpreter(find_source=find_on_disk).load(read_file(path))
    values = {name: getattr(binding, "value", None) for name, binding in exports(module).items()}
    readers = {name: _reader(x) for name, x in values.items() if isinstance(x, Closure)}
    spelled = {_with_domain(operator): operator for operator in operators}
    found = {spelled[name]: reader for name, reader in readers.items() if name in spelled}
    for name, reader in readers.items():
        namesakes = [x for x in operators if x.rpartition(".")[2] == name and x not in found]
        unknown = [x for x in namesakes if x not in READERS and not is_standard(x)]
        if len(meant := unknown or namesakes) > 1:
            names = sorted(map(_with_domain, meant))
            message = f"{name} in {path} could define any of {listing(names)}"
            raise EshkolError("usage", message, hint=f"name it with its domain, as {names[0]}")
        found |= dict.fromkeys(meant, reader)
    return found


def _with_domain(operator: str) -> str:
    domain, _, op_type = operator.rpartition(".")
    return f"{domain or 'ai.onnx'}/{op_type}"


def _reader(procedure: Closure) -> Reader:
    def read(*inputs: Any, **options: Any) -> list[Any]:
        inputs += (None,) * (len(procedure.code.required) - len(inputs))
        pairs = ((Keyword(name), _as_value(x)) for name, x in options.items())
        with places.tracing("imported"):
            result = machine.call(procedure, *map(_as_value, inputs), *sum(pairs, ()))
        several = result.items if isinstance(result, Values) else result
        results = list(several) if isinstance(several, List | tuple) else [result]
        if not results or not all(isinstance(each, Tensor) for each in results):
            message = (
                f"{procedure.name} must give a tensor or a list of them, got {mention(result)}"
            )
            raise EshkolError("wrong-type", message, span=procedure.code.span)
        return [as_abstract(each.array) for each in results]

    names = procedure.code.keywords
    return Reader(1, read, {each: x for x in names for each in (x.replace("-", "_"), x)})


def _is_name(text: str) -> bool:
    return text.isidentifier() and not keyword.iskeyword(text)


def _as_value(value: Any) -> Any:
    if isinstance(value, tuple):
        return make_list(map(_as_value, value))
    return (
        False
        if value is None
        else boxed(as_abstract(value) if isinstance(value, np.ndarray) else value)
    )


def advice(node: ir.Node) -> str:
    """Return the lines that would define the operator of `node`, but for what it computes."""
    inputs = ["x"] if len(node.inputs) == 1 else [f"x{n + 1}" for n in range(len(node.inputs))]
    attributes = {name: each for name, each in node.attributes.items() if name.isidentifier()}
    signature = [flat(Name(Symbol(node.op_type))), *inputs, *(f":{n} {n}" for n in attributes)]
    title = re.sub(r"[^a-z0-9-]", "", kebab(node.op_type)) or "custom"
    function = title.replace("-", "_") if _is_name(title.replace("-", "_")) else "custom"
    typed = [
        f"{name}{'_' * keyword.iskeyword(name)}: {_PYTHON_TYPES.get(x.type, 'Array')}"
        for name, x in attributes.items()
    ]
    parameters = [*(f"{name}: Array" for name in inputs), *["*"] * bool(typed), *typed]
    lines = [
        "say what it computes in a file, and pass that to import as --ops FILE.esk",
        "  (require eshkol/xla)",
        f"  (define ({' '.join(signature)})",
        "    …)",
        "or in a plugin, as a function of JAX",
        f'  @op("{title}")',
        f"  def {function}({', '.join(parameters)}) -> Array:",
        "      return …",
        f'  registry.operator({full_name(node.domain, node.op_type)!r}, "my_plugin:{function}")',
    ]
    return "\n      ".join(lines)
