"""Calls into C: `xla/register-custom-call`."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eshkol_lang.data import Keyword, Tensor
from eshkol_lang.errors import site
from eshkol_lang.evaluator import nodes
from eshkol_lang.evaluator.expander import (
    check_permission,
    define_variable,
    definer,
    expand,
    invoke,
    malformed,
    parts,
)
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.signatures.patterns import TensorPattern
from eshkol_lang.signatures.reading import Reader
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, respell, syntax_error
from eshkol_lang.tensors import dtypes
from eshkol_port.plugin import BuiltinModule
from eshkol_qllm.abi import SharedLibrary
from eshkol_qllm.c_function import CFunction
from eshkol_qllm.signatures import Signature

_USAGE = (
    '(xla/register-custom-call "name" :library "file" :function "symbol"'
    " :input-types [type …] :output-type type)"
)


def _declare(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(xla/register-custom-call "a_b" :library file …)` defines `a-b` as a function in C.

    The options are `:function`, `:input-types` and `:output-type`. Needs access to c.
    """
    head = form.items[0]
    assert isinstance(head, Name)
    check_permission(head, "c", scope.module)
    title, *rest = parts(form, _USAGE, 3, math.inf)
    options = {_keyword(key): value for key, value in zip(rest[::2], rest[1::2], strict=False)}
    known = {"library", "function", "input-types", "output-type"}
    is_named = isinstance(title, Atom) and isinstance(title.value, str) and title.value
    if not is_named or len(rest) != 2 * len(options) or not {"library"} <= options.keys() <= known:
        raise malformed(form, _USAGE)
    name = title.value.replace("_", "-")  # type: ignore[union-attr]
    variable = define_variable(Name(respell(head.identifier, name), title.span), scope)
    signature = _signature(options.get("input-types"), options.get("output-type"))
    folders = Path(scope.module.source.name).parent, Path()

    def link(library: str, symbol: str) -> Primitive:
        site.span = form.span
        function = CFunction(name, SharedLibrary(library, folders), symbol, signature)

        def procedure(*arguments: Any) -> Tensor:
            return Tensor(function(arguments))

        return Primitive(name, procedure)

    def rest_of_it() -> Node:
        named = [
            expand(each, scope) for each in (options["library"], options.get("function", title))
        ]
        value = invoke(Primitive(head.text, link), named, form.span)
        return nodes.Write(variable, value, form.span, defines=True)

    return rest_of_it


def _keyword(form: Form) -> str:
    return form.value.name if isinstance(form, Atom) and isinstance(form.value, Keyword) else ""


def _signature(inputs: Form | None, output: Form | None) -> Signature:
    if inputs is None:
        if output is not None:
            raise syntax_error(output, ":output-type needs :input-types")
        return Signature(None, None)
    if not isinstance(inputs, Group) or inputs.opener != "[" or not inputs.items:
        raise syntax_error(inputs, ":input-types is a list of types, in square brackets")
    taken = [*map(_type, inputs.items)]
    signature = Signature(taken, _type(output) if output else taken[0])
    if output and (unknown := signature.unknown_sizes()):
        raise syntax_error(output, f"no input gives the size {unknown[0].split()[0]}")
    return signature


def _type(form: Form) -> TensorPattern:
    if isinstance(form, Name) and form.text in dtypes.BY_NAME:
        return TensorPattern(dtypes.BY_NAME[form.text], (), f"{form.text} []", form.span)
    pattern = Reader().tensor(form)
    is_plain = pattern and pattern.dtype and pattern == pattern.plain()
    if not (pattern and is_plain) or pattern.shape is None or ... in pattern.shape:
        hint = "write f32, or (Tensor f32 [rows columns]); leading axes are mapped over"
        raise syntax_error(form, "a C function's type needs its dtype and its rank", hint)
    return pattern


module = BuiltinModule(values={"xla/register-custom-call": definer(_declare)})
