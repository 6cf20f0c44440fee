"""A name's entry: a docstring in Python, or the `;;` lines above a definition in Eshkol."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eshkol_lang.effects.definitions import Effect, Operation
from eshkol_lang.errors import Source
from eshkol_lang.evaluator.expander import Definer
from eshkol_lang.evaluator.procedures import Closure, Control, OpProcedure, Primitive
from eshkol_lang.evaluator.scope import (
    Binding,
    Cell,
    Contextual,
    Macro,
    Module,
    Restricted,
    Special,
)
from eshkol_lang.signatures.expanding import split_header
from eshkol_lang.syntax.forms import Group, starts_with
from eshkol_lang.syntax.layout import flat
from eshkol_lang.syntax.reader import read_from
from eshkol_lang.syntax.writer import mention

_EFFECTS = "Effects and their handlers"
_COMMENT = r"((?:^;;(?!;).*\n)*)"


@dataclass(frozen=True)
class Entry:
    """`topic` is the title of the file that defines the name."""

    usage: str
    text: str
    topic: str = ""

    def __str__(self) -> str:
        return "\n".join([self.usage, *(f"  {line}".rstrip() for line in self.text.splitlines())])


def entry_for(name: str, binding: Binding, module: Module, sources: Iterable[Source]) -> Entry:
    """A macro does not know its file, so it is looked for in `sources`."""
    if isinstance(binding, Restricted):
        found = _of_value(name, binding.value, module)
        return Entry(found.usage, f"{found.text} Needs access to {binding.needs}.", found.topic)
    if isinstance(binding, Cell):
        written = _in_source(name, binding.name, binding.module.source)
        if written and (written.text or not isinstance(binding.value, Primitive | Control)):
            return written
        return _of_value(name, binding.value, module)
    if isinstance(binding, Macro):
        entries = filter(None, (_in_source(name, name, source) for source in sources))
        return next(entries, None) or _of_function(name, binding.transform)
    if isinstance(binding, Special):
        return _of_function(
            name, binding.declare if isinstance(binding, Definer) else binding.expand
        )
    return _of_value(name, binding, module)


def _in_source(name: str, defined: str, source: Source) -> Entry | None:
    """An operation stands indented in its `define-effect`."""
    word = rf"{re.escape(defined)}(?=[\s)])"
    definition = rf"{_COMMENT}^(?=\(define(?:-syntax|-macro|-effect|-handler|-type)? \(?{word})"
    operation = rf"((?:^  ;;.*\n)+)  \[?(?=\({word})"
    found = re.search(definition, source.text, re.MULTILINE)
    if found:
        form = next(read_from(source, found.end()))
        assert isinstance(form, Group)
        row = split_header(form.items[2:])[0].row if starts_with(form, "define") else None
        usage = flat(form.items[1]) + (f" : {flat(row)}" if row else "")
    elif found := re.search(operation, source.text, re.MULTILINE):
        effect = re.findall(r"^\(define-effect (\S+)", source.text[: found.start()], re.MULTILINE)
        if not effect:
            return None
        usage = flat(next(read_from(source, found.end()))) + _row(effect[-1:])
    else:
        return None
    title = re.match(r";;; *(.*)", source.text)
    text = re.sub(r"(?m)^ *;; ?", "", found[1]).strip()
    return Entry(usage.replace(defined, name, 1), text, title[1] if title else "")


def _row(effects: Sequence[str]) -> str:
    return f" : {{{' '.join(effects)}}}" if effects else ""


def _of_value(name: str, value: Any, module: Module) -> Entry:
    if isinstance(value, Contextual):
        value = value.make(module)
    if isinstance(value, Control):
        value = value.primitive
    if isinstance(value, OpProcedure):
        words = [
            _word(p.keyword, p.default, is_option=not p.by_position)
            for p in value.op.parameters.values()
        ]
        return Entry(_call(name, words), value.doc, _topic(value.op.function.__module__))
    if isinstance(value, Primitive):
        usage = _call(name, map(_parameter, value.parameters)) + _row(value.row)
        return Entry(usage, value.doc, _topic(value.home))
    if isinstance(value, Operation):
        words = list(value.parameters or ())
        words[len(words) - len(value.fallbacks) :] = (
            f"[{each}]" for each in words[len(words) - len(value.fallbacks) :]
        )
        return Entry(
            _call(name, words) + _row([value.effect] * value.is_in_rows), value.doc, _EFFECTS
        )
    if isinstance(value, Effect):
        operations = ", ".join(f"`{each.name}`" for each in value.operations)
        return Entry(name, f"The effect of {operations}.", _EFFECTS)
    if isinstance(value, Closure) and (span := value.code.span):
        written = _in_source(name, value.name, span.source)
        if not written and span.text.startswith(f"({value.name} "):
            usage = span.text.replace(value.name, name, 1)
            return Entry(usage, "A variant of a union, from fields of these types.")
        return written or Entry(_call(name, value.code.required), "")
    if isinstance(value, np.dtype):
        return Entry(name, f"The dtype {value.name}.", "Dtypes")
    return Entry(name, f"It is {mention(value)}.")


def _of_function(name: str, function: Any) -> Entry:
    return Entry(name, inspect.getdoc(function) or "", _topic(function.__module__))


def _topic(python_module: str) -> str:
    first = (sys.modules[python_module].__doc__ or "").partition("\n")[0]
    return re.split(r"[.:] |\.$", first)[0]


def _call(name: str, words: Iterable[str]) -> str:
    return f"({' '.join([name, *words])})"


def _parameter(parameter: inspect.Parameter) -> str:
    name = parameter.name.strip("_").replace("_", "-")
    if parameter.kind is parameter.VAR_POSITIONAL:
        return f"{name} …"
    return _word(name, parameter.default, is_option=parameter.kind is parameter.KEYWORD_ONLY)


def _word(name: str, default: Any, *, is_option: bool) -> str:
    if default is inspect.Parameter.empty:
        return f":{name} {name}" if is_option else name
    shown = None if default is None or type(default) is object else mention(default)
    if is_option:
        return f"[:{name} {shown or '…'}]"
    return f"[{name} {shown}]" if shown else f"[{name}]"
