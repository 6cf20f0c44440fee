"""`export-to-python`, and the loading of a program for its exports."""

from __future__ import annotations

import keyword
import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Keyword, Symbol, Tensor
from eshkol_lang.errors import EshkolError, Span, did_you_mean, listing, site
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import (
    XLA_MODULE,
    check_permission,
    expand,
    invoke,
    malformed,
    parts,
)
from eshkol_lang.evaluator.lambdas import expand_function
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Primitive, code_of, wrong_count
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.interpreter import PERMISSIONS, Interpreter, find_on_disk, read_file
from eshkol_lang.library import random
from eshkol_lang.signatures.reading import Reader
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, is_name, syntax_error
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms.staging import jit
from eshkol_port import registry
from eshkol_port._arguments import as_path
from eshkol_port.model.folder import is_model_source
from eshkol_port.model.inputs import Input, converted
from eshkol_port.model.model import StrPath
from eshkol_python.data import is_of_pytorch, pytorch_elements
from eshkol_python.values import Function, PythonObject, from_python, held

_USAGE = '(export-to-python procedure :name "Name" :signature [type … -> type])'

_exports: ContextVar[dict[str, Function] | None] = ContextVar("exports", default=None)


class Exported(Function):
    """Plain calls are compiled. A tensor gets its declared dtype, as a model's input does."""

    def __init__(self, procedure: Procedure, name: str, is_typed: bool, span: Span | None) -> None:
        super().__init__(procedure, name)
        self._span = span
        self._code = code_of(procedure) if is_typed else None
        self._compiled, self._generator = jit(procedure), Tensor(random.key_of(0))

    def __call__(self, *positional: Any, **named: Any) -> Any:
        site.span = self._span  # Or an error would point at the last form of an earlier call.
        try:
            return super().__call__(*positional, **named)
        except EshkolError as error:
            error.span = error.span or self._span
            raise

    def _call(self, arguments: Sequence[Any]) -> Any:
        with random.using(self._generator):
            return machine.call(self._compiled, *arguments)

    def _arguments(self, positional: Sequence[Any], named: Mapping[str, Any]) -> list[Any]:
        positional, named = jax.tree.map(_from_pytorch, (list(positional), named))
        if self._code is None:
            return super()._arguments(positional, named)
        names, signature = self._code.required, self._code.signature
        if named:
            raise EshkolError("arity", f"{self.__name__} takes its arguments by position")
        if len(positional) != len(names):
            raise wrong_count(self.__name__, len(names), len(names), len(positional))
        patterns = signature.tensors()
        taken = {x.dtype for x in patterns.values()}
        given = {x.dtype for _, x in signature.result.tensors("")}
        if (taken | given) & {
            dtypes.F64,
            dtypes.C128,
        } or dtypes.I64 in given:
            _require_64_bits(self.__name__)
        return [
            self._tensor(Input(name, patterns[name]), x) if name in patterns else from_python(x)
            for name, x in zip(names, positional, strict=True)
        ]

    def _tensor(self, wanted: Input, given: Any) -> Any:
        is_complex = hasattr(given, "dtype") and np.iscomplexobj(given)
        if is_complex or isinstance(given, Mapping):  # The signature alone judges these.
            return from_python(given)
        return from_python(converted([wanted], {wanted.name: given})[wanted.name])


def _from_pytorch(leaf: Any) -> Any:
    return pytorch_elements(leaf) if is_of_pytorch(leaf) else leaf


def _require_64_bits(name: str) -> None:
    if dtypes.in_effect(dtypes.F64) != dtypes.F64:
        hint = 'call jax.config.update("jax_enable_x64", True) first'
        raise EshkolError("precision", f"the signature of {name} needs 64 bits", hint=hint)


def export_form(form: Group, scope: Scope) -> Node:
    """`(export-to-python f :name "N" :signature [type … -> type])` makes `f` a callable of Python.

    It is the form's value, and `eshkol_python.load(file).N`. Needs access to python.
    """
    head = form.items[0]
    assert isinstance(head, Name)
    check_permission(head, "python", scope.module)
    subject, *rest = parts(form, _USAGE, 1, math.inf)
    options = {_option(key): value for key, value in zip(rest[::2], rest[1::2], strict=False)}
    if len(rest) != 2 * len(options) or not options.keys() <= {"name", "signature"}:
        raise malformed(form, _USAGE)
    name, signature = _name(options.get("name", subject)), options.get("signature")

    def export(procedure: Procedure) -> PythonObject:
        places.before_effect("export-to-python")
        function = Exported(procedure, name, signature is not None, form.span)
        if (found := _exports.get()) is not None and found.setdefault(name, function) != function:
            raise EshkolError("usage", f"{name} is exported twice", span=form.span)
        return held(function, name)

    def require(procedure: Procedure) -> Procedure:
        return procedure

    value = invoke(Primitive(head.text, require), [expand(subject, scope)], form.span)
    value = _held_to(signature, name, value, scope) if signature else value
    return invoke(Primitive(head.text, export), [value], form.span)


def _option(form: Form) -> str:
    return form.value.name if isinstance(form, Atom) and isinstance(form.value, Keyword) else ""


def _name(form: Form) -> str:
    match form:
        case Name(text=text):
            name = text.replace("-", "_")
        case Atom(value=str(name)):
            pass
        case _:
            name = ""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise syntax_error(form, "this is no name for Python", 'write :name "my_function"')
    return name


def _held_to(signature: Form, name: str, procedure: Node, outer: Scope) -> Node:
    """Return `(lambda ([x : Type] …) : Result (procedure x …))`, so that types mean the usual."""
    items = signature.items if isinstance(signature, Group) and signature.opener == "[" else ()
    if [n for n, item in enumerate(items) if is_name(item, "->")] != [len(items) - 2]:
        raise malformed(signature, "[type … -> type], with (Values type …) for several results")
    *taken, _, result = items
    reader = Reader(outer)
    for type_ in (*taken, result):
        reader.type(type_)
    if reader.strangers:
        raise syntax_error(reader.strangers[0], f"there is no type {reader.strangers[0].text}")
    scope, colon, callee = Scope(outer), Name(Symbol(":")), Name(Symbol("exported procedure"))
    names = [Name(Symbol(f"argument {number + 1}"), signature.span) for number in range(len(taken))]
    typed = (Group((x, colon, type_), opener="[") for x, type_ in zip(names, taken, strict=True))
    body = [colon, result, Group((callee, *names), signature.span)]
    variable, required = scope.local(callee.identifier), outer.module.required
    outer.module.required = required | {XLA_MODULE}  # Without it a signature only warns.
    try:
        function = expand_function(name, Group(tuple(typed)), body, scope, signature)
    finally:
        outer.module.required = required
    return nodes.Let([(variable, procedure)], function)


class Exports(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        hint = did_you_mean(name, vars(self)) or f"It exports {listing(vars(self))}"
        raise AttributeError(f"the program has no export-to-python named {name}. {hint}")


def load(path: StrPath) -> Exports:
    """Run an Eshkol file, but not its `main`, and return what it gives to `export-to-python`.

    The file is your own, as a module that you import is, so it has every permission.
    """
    file = as_path("the program", path)
    if file.is_dir() or is_model_source(file):
        hint = "open a model folder with eshkol_port.load"
        raise EshkolError("usage", f"{file} is not a program", hint=hint)
    interpreter = Interpreter(registry.installed(), allow=PERMISSIONS, find_source=find_on_disk)
    token = _exports.set(found := dict[str, Function]())
    try:
        with jax.enable_x64(True), random.generating():
            interpreter.load(read_file(file))
    finally:
        _exports.reset(token)
    return Exports(**found)
