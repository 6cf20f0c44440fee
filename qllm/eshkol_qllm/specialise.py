"""`qllm.esk`, partially evaluated for one configuration.

Its parameter `c` is known, so tests on it are decided and it is passed no more. Blocks that differ
get their own version of each function in which they differ.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from eshkol_lang.errors import Source
from eshkol_lang.syntax.forms import Atom, Form, Group, Name, is_name, names_in, starts_with
from eshkol_lang.syntax.layout import Comment, flat
from eshkol_lang.syntax.reader import read
from eshkol_port.porting.spelling import brackets, name
from eshkol_port.porting.spelling import form as call

Settings = Mapping[str, Any]

_KNOWN = "c"
_LONGEST_INLINED = 60


class Specialiser:
    """`definitions` gathers the functions that `body_of` needed, each after those that it calls."""

    def __init__(self, source: Source) -> None:
        defines = (form for form in read(source) if starts_with(form, "define"))
        self._generic = {flat(items(form.items[1])[0]): form for form in defines}
        self._versions: dict[str, list[str]] = {}
        self.definitions: list[Form] = []

    def body_of(self, function: str, c: Settings) -> Form:
        return self._reduce(self._generic[function].items[-1], c)

    def _reduce(self, form: Form, c: Settings) -> Form:
        if isinstance(form, Name) and form.text.startswith(f"{_KNOWN}."):
            return Atom(c[form.text.partition(".")[2]])
        if not isinstance(form, Group):
            return form
        head, *rest = form.items
        if is_name(head, "fold"):
            return self._through_blocks(rest[1], rest[2], c["blocks"])
        if (branch := self._branch(form, c)) is not None:
            return self._reduce(branch, c)
        if form.opener == "(" and flat(head) in self._generic:
            return self._call(flat(head), [self._reduce(each, c) for each in rest[:-1]], c)
        return _simplified(replace(form, items=tuple(self._reduce(x, c) for x in form.items)))

    def _branch(self, form: Group, c: Settings) -> Form | None:
        """Return the part of a conditional that is taken. Each test in the file is on `c`."""

        def known(test: Form) -> Any:
            return is_name(test, "else") or _value(self._reduce(test, c))

        head, *rest = form.items
        match flat(head):
            case "if":
                return rest[1] if known(rest[0]) is not False else rest[2]
            case "and":
                return rest[1] if known(rest[0]) is not False else Atom(False)
            case "or":
                return rest[0] if known(rest[0]) is not False else rest[1]
            case "not":
                return Atom(known(rest[0]) is False)
            case "cond":
                return next(body for test, body in map(items, rest) if known(test) is not False)
            case "case":
                clauses, key = map(items, rest[1:]), known(rest[0]).name
                return next(body for keys, body in clauses if key in map(flat, items(keys)))
        return None

    def _call(self, function: str, arguments: Sequence[Form], c: Settings) -> Form:
        generic, body = self._generic[function], self.body_of(function, c)
        parameters = items(generic.items[1])[1:-1]
        given = dict(zip(map(flat, parameters), arguments, strict=True))
        if _can_inline(body, given):
            return _substituted(body, given)
        versions = self._versions.setdefault(function, [])
        is_new = flat(body) not in versions
        versions += [flat(body)] * is_new
        number = versions.index(flat(body)) + 1
        own = function if number == 1 else f"{function}-{number}"
        used = [each for each in given if each in {n.partition(".")[0] for n in names_in(body)}]
        if is_new:
            header = call(own, *map(name, used))
            self.definitions += [*_comments(generic), call("define", header, body)]
        return call(own, *(given[each] for each in used))

    def _through_blocks(self, x: Form, layers: Form, blocks: Sequence[Settings]) -> Form:
        steps = [self._call("block", [name("layer"), x], each) for each in blocks]
        if len(set(map(flat, steps))) == 1:
            return call("fold", call("lambda", Group((x, name("layer"))), steps[0]), x, layers)
        bindings = (
            brackets(x, _substituted(step, {"layer": name(f"{flat(layers)}.{n}")}))
            for n, step in enumerate(steps)
        )
        return call("let*", Group(tuple(bindings)), x)


def items(form: Form) -> tuple[Form, ...]:
    assert isinstance(form, Group)
    return form.items


def _value(form: Form) -> Any:
    assert isinstance(form, Atom)
    return form.value


def _simplified(form: Group) -> Form:
    """Add whole numbers, drop a binding of a name to itself, and join nested bindings."""
    head, *rest = form.items
    if is_name(head, "+") and all(isinstance(each, Atom) for each in rest):
        return Atom(sum(map(_value, rest)))
    if not is_name(head, "let*"):
        return form
    bindings: list[Form] = []
    for binding in items(rest[0]):
        variable, value = items(binding)
        if starts_with(value, "let*") and flat(value.items[2]) == flat(variable):
            bindings += items(value.items[1])
        elif flat(value) != flat(variable):
            bindings.append(binding)
    return call("let*", Group(tuple(bindings)), rest[1])


def _can_inline(body: Form, arguments: Mapping[str, Form]) -> bool:
    """It must be short, bind nothing, read no field of an argument, and compute none twice."""
    names = list(names_in(body))
    return (
        len(flat(body)) <= _LONGEST_INLINED
        and not {"let", "let*"} & set(names)
        and not any("." in each and each.partition(".")[0] in arguments for each in names)
        and all(names.count(each) < 2 for each in arguments)
    )


def _substituted(form: Form, values: Mapping[str, Form]) -> Form:
    if isinstance(form, Group):
        return replace(form, items=tuple(_substituted(item, values) for item in form.items))
    return values.get(form.text, form) if isinstance(form, Name) else form


def _comments(definition: Group) -> list[Form]:
    assert definition.span
    above = re.search(r"(?m)(^;; .*\n)*\Z", definition.span.source.text[: definition.span.start])
    return [Atom(Comment(line[3:])) for line in (above[0] if above else "").splitlines()]
