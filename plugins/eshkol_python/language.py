"""Python's modules and objects."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from typing import Any

from eshkol_lang.data import Keyword, Symbol
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine, nodes
from eshkol_lang.evaluator.expander import (
    check_permission,
    define_variable,
    definer,
    invoke,
    malformed,
    parts,
    sequence,
)
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.evaluator.scope import Restricted, Scope, Special
from eshkol_lang.syntax.forms import Atom, Group, Name, respell
from eshkol_port.plugin import BuiltinModule
from eshkol_python.attributes import attribute
from eshkol_python.boundary import in_python
from eshkol_python.data import as_data
from eshkol_python.exporting import export_form
from eshkol_python.values import PythonObject, from_python, to_python

_USAGE = "(import-python module), or after the module :as name or :only [name …]"

_library = Library()


def _import_form(form: Group, scope: Scope) -> Callable[[], Node]:
    """`(import-python module)` defines a module of Python, whose attributes a dot reads.

    `:as name` renames it, and `:only [name …]` defines those members. Needs access to python.
    """
    head = form.items[0]
    assert isinstance(head, Name)
    check_permission(head, "python", scope.module)
    loaders: dict[Name, tuple[Callable[[str, str], Any], str]]
    match parts(form, _USAGE, 1, math.inf):
        case [Name(text=module) as whole]:
            top = Name(respell(whole.identifier, module.partition(".")[0]), whole.span)
            loaders = {top: (_import, top.text)}
        case [Name(text=module), Atom(value=Keyword(name="as")), Name() as alias]:
            loaders = {alias: (_import, module)}
        case [Name(text=module), Atom(value=Keyword(name="only")), Group(items, tail=None)] if all(
            isinstance(item, Name) for item in items
        ):
            loaders = {x: (_member, x.text) for x in items if isinstance(x, Name)}
        case _:
            raise malformed(form, _USAGE)
    definitions = []
    for name, (load, wanted) in loaders.items():
        operands = [nodes.Constant(module), nodes.Constant(wanted)]
        value = invoke(Primitive(head.text, load), operands, form.span)
        definitions.append(
            nodes.Write(define_variable(name, scope), value, form.span, defines=True)
        )
    return lambda: sequence(definitions)


def _module_named(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        hint = "install it beside eshkol-port, or add its folder to PYTHONPATH"
        raise EshkolError("python", f"Python has no module {error.name}", hint=hint) from error


def _import(module: str, defined: str) -> Any:
    with in_python(f"import of {module}"):
        _module_named(module)
        return from_python(_module_named(defined), defined)


def _member(module: str, name: str) -> Any:
    """As in Python, the member may be a module that is not yet imported."""
    with in_python(f"import of {module}"):
        home = _module_named(module)
        __import__(module, fromlist=[name.replace("-", "_")])
        return from_python(attribute(home, name, module), name)


@_library.define("python-object?")
def _is_object(value: Any) -> bool:
    """Whether `value` is an object that Python gave and that was not converted."""
    return isinstance(value, PythonObject)


@_library.define("python->eshkol")
def _converted(value: Any) -> Any:
    """An object as data, throughout: any array is a tensor, and any other iterable a list.

    A mapping is a record, or a hash table if a key is no string.
    """
    with in_python("python->eshkol"):
        return as_data(to_python(value))


@_library.define("python-attribute")
def _attribute(value: Any, name: str | Symbol) -> Any:
    """The attribute `name` of any value as Python sees it, such as a method of a tensor."""
    name = name.name if isinstance(name, Symbol) else name
    with in_python(name):
        thing = to_python(value)
        return from_python(attribute(thing, name, f"this {type(thing).__name__}"), name)


@_library.define("python-set-attribute!")
def _set_attribute(target: Any, name: str | Symbol, value: Any) -> None:
    """Assign the attribute `name` of an object."""
    name = name.name if isinstance(name, Symbol) else name
    with in_python(f"assignment of {name}"):
        setattr(_object(target), name.replace("-", "_"), to_python(value))


@_library.define("python-item")
def _item(value: Any, key: Any, *keys: Any) -> Any:
    """`value[key, …]`, as Python reads it."""
    with in_python("python-item"):
        index = tuple(map(to_python, (key, *keys))) if keys else to_python(key)
        return from_python(to_python(value)[index])


@_library.define("python-set-item!")
def _set_item(target: Any, key: Any, value: Any) -> None:
    """Assign `target[key]` of an object."""
    with in_python("python-set-item!"):
        _object(target)[to_python(key)] = to_python(value)


@_library.define("python-with")
def _with(manager: Any, body: Procedure) -> Any:
    """Call `body` with what a context manager gives, as Python's `with` does."""
    with in_python("python-with"), to_python(manager) as given:
        return machine.call(body, from_python(given))
    return None  # The manager has swallowed an error.


def _object(target: Any) -> Any:
    if not isinstance(target, PythonObject):
        message = "this is a value of Eshkol, of which Python would change only a copy"
        raise EshkolError("wrong-type", message, hint="use record-with, list-set! or tensor-set!")
    return target.thing


module = BuiltinModule(
    values={
        "import-python": definer(_import_form),
        "export-to-python": Special(export_form),
        **{name: Restricted("python", each) for name, each in _library.items()},
    }
)
