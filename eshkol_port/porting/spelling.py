"""One call of an op as a form, in the shortest spelling that means the same."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from eshkol_lang import ops
from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.syntax.forms import Atom, Form, Group, Name
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.tensors.op import Call
from eshkol_lang.tensors.parameters import REQUIRED, Parameter
from eshkol_lang.tensors.sizes import Size

_FEW_ROWS = 8


class Context(Protocol):
    """How the code around a call refers to things."""

    def tensor(self, value: Abstract) -> Form: ...

    def size(self, size: Size) -> Form: ...

    def layer(self, fields: Mapping[str, str], call: Call) -> Form | None:
        """Return the record that holds exactly the call's weights, if there is one."""


def name(text: str) -> Name:
    return Name(Symbol(text))


def form(head: str, *items: Form) -> Group:
    return Group((name(head), *items))


def brackets(*items: Form) -> Group:
    return Group(items, opener="[")


def option(keyword: str, value: Form) -> list[Form]:
    return [Atom(Keyword(keyword)), value]


def record(fields: Mapping[str, Form]) -> Form:
    return form("record", *(part for key, value in fields.items() for part in option(key, value)))


def spell_call(call: Call, context: Context) -> Form:
    op = call.op
    if op is ops.full and call["value"].content is not None:
        return _filled(call["shape"], call["value"], context)
    if op is ops.arange and (call["start"], call["step"]) == (0, 1):
        return form("arange", spell_setting(call["stop"], context), *_dtype_option(call["dtype"]))
    layer = context.layer(op.fields, call) if op.fields else None
    positional: list[Form] = []
    options: list[Form] = []
    needed = 0
    for parameter in op.parameters.values():
        value = call[parameter.name]
        if layer and parameter.name in op.fields.values():
            continue
        is_default = parameter.default is not REQUIRED and _is_default(value, parameter.default)
        if not parameter.by_keyword or (parameter.by_position and parameter.default is REQUIRED):
            positional.append(_argument(call, parameter, context))
            needed = needed if is_default else len(positional)
        elif not is_default:
            options += option(parameter.keyword, _argument(call, parameter, context))
    if op is ops.transpose and needed > 1:
        needed = len(positional)
    first, *rest = positional[:needed]
    head = "-" if op is ops.negate else op.name
    return form(head, first, *([layer] if layer else []), *rest, *options)


def _is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _argument(call: Call, parameter: Parameter, context: Context) -> Form:
    value = call[parameter.name]
    if parameter.kind is None or value is None:
        return spell_setting(value, context, text="a string" in parameter.expects)
    if isinstance(value, tuple):
        return brackets(*(spell_tensor(item, context) for item in value))
    if value.content is not None and _takes_dtype(call, parameter, value):
        return _elements(value.content, context)
    return spell_tensor(value, context)


def _takes_dtype(call: Call, parameter: Parameter, value: Abstract) -> bool:
    """Return whether bare numbers would get the literal's dtype here."""
    if value.dtype == dtypes.STRING or (value.dtype == dtypes.BOOL and call.op is ops.equal):
        return False
    if parameter.kind == "index":
        return value.dtype == dtypes.I64 and 0 not in value.shape and not _is_tall(value)
    partners = (x for p, x in call.tensors() if p.kind == "array" and x.content is None)
    return parameter.kind == "array" and value.ndim == 0 and any(True for _ in partners)


def spell_tensor(value: Abstract, context: Context) -> Form:
    content = value.content
    if content is None:
        return context.tensor(value)
    if content.size == 0:
        return _filled(value.shape, literal(np.zeros((), value.dtype)), context)
    if _is_tall(value):
        flat = Abstract(value.dtype, (content.size,), content.ravel())
        return form("reshape", spell_tensor(flat, context), spell_setting(value.shape, context))
    return form("tensor", _elements(content, context), *_dtype_option(value.dtype))


def _is_tall(value: Abstract) -> bool:
    """Each row of a long literal takes a line, however short it is."""
    *rows, length = np.shape(value.content) or (1,)  # type: ignore[arg-type]
    return math.prod(rows) > max(_FEW_ROWS, length)


def spell_number(value: Abstract, context: Context) -> Form:
    """Spell a tensor of rank 0 where a plain number or boolean will do as well."""
    return context.tensor(value) if value.content is None else _elements(value.content, context)


def _filled(shape: tuple, value: Abstract, context: Context) -> Form:
    assert value.content is not None
    word = {"0": "zeros", "0.0": "zeros", "1": "ones", "1.0": "ones"}.get(
        repr(value.content.item())
    )
    fill = [] if word else [_elements(value.content, context)]
    return form(word or "full", spell_setting(shape, context), *fill, *_dtype_option(value.dtype))


def _dtype_option(dtype: dtypes.DType) -> list[Form]:
    return [] if dtype == dtypes.F32 else option("dtype", name(dtypes.name_of(dtype)))


def _elements(content: np.ndarray, context: Context) -> Form:
    if content.ndim:
        return brackets(*(_elements(content[i, ...], context) for i in range(len(content))))
    element = content.item() if content.dtype.hasobject else dtypes.shortest(content)
    return spell_setting(element, context, text=True)


def spell_setting(value: Any, context: Context, *, text: bool = False) -> Form:
    if isinstance(value, Atom):  # A parameter of the function stands for it.
        return value
    if isinstance(value, tuple):
        return brackets(*(spell_setting(item, context, text=text) for item in value))
    if isinstance(value, Size):
        return context.size(value)
    if isinstance(value, np.dtype):
        return name(dtypes.name_of(value))
    if isinstance(value, str) and not text:
        return form("quote", name(value))
    return Atom(False if value is None else value)
