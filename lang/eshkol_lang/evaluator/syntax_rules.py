"""`syntax-rules`: hygienic macros by pattern and template.

Each name in a template becomes an alias that belongs to one expansion. It can capture nothing
around the macro's use, and unless the expansion binds it, it means what it did at the definition.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from eshkol_lang import limits
from eshkol_lang.errors import Span
from eshkol_lang.evaluator.expander import malformed
from eshkol_lang.evaluator.scope import Scope
from eshkol_lang.syntax.forms import (
    Alias,
    Atom,
    Form,
    Group,
    Identifier,
    Name,
    is_name,
    respell,
    syntax_error,
)
from eshkol_lang.syntax.layout import flat

Matches = dict[Identifier, Any]
"""For each pattern variable a form, or under an ellipsis its `_Repeats`."""


@dataclass(frozen=True, eq=False)
class _Repeats:
    """What a variable under `depth` ellipses held in each turn of the outermost `ellipsis`."""

    values: Sequence[Any]
    depth: int
    ellipsis: object


@dataclass(frozen=True, eq=False)
class Expansion:
    scope: Scope
    span: Span | None


class SyntaxRules:
    def __init__(self, form: Group, scope: Scope) -> None:
        usage = "(syntax-rules (literal …) [pattern template] …)"
        items = list(form.items[1:])
        self.ellipsis = items.pop(0).text if items and isinstance(items[0], Name) else "..."  # type: ignore[union-attr]
        if not items or not isinstance(items[0], Group):
            raise malformed(form, usage)
        self.scope = scope
        self.literals = {item.identifier for item in items[0].items if isinstance(item, Name)}
        self.rules: list[tuple[Group, Form]] = []
        for rule in items[1:]:
            match rule:
                case Group(items=[Group(items=[_, *_]) as pattern, template]):
                    self.rules.append((pattern, template))
                case _:
                    raise malformed(rule, usage)

    def __call__(self, form: Group, use: Scope) -> Form:
        for pattern, template in self.rules:
            matches: Matches = {}
            if self._match_items(pattern.items[1:], pattern.tail, _rest(form, 1), use, matches):
                return self._fill(template, matches, Expansion(self.scope, form.span))
        head = form.items[0]
        usages = (Group((head, *rule.items[1:]), tail=rule.tail) for rule, _ in self.rules[:3])
        raise malformed(form, " or ".join(map(flat, usages)))

    def _is_ellipsis(self, form: Form) -> bool:
        return isinstance(form, Name) and form.text == self.ellipsis and not self._is_literal(form)

    def _is_literal(self, name: Name) -> bool:
        return name.identifier in self.literals

    def _match(self, pattern: Form, form: Form, use: Scope, matches: Matches) -> bool:
        if isinstance(pattern, Atom):
            same_type = isinstance(form, Atom) and type(form.value) is type(pattern.value)
            return same_type and form.value == pattern.value  # type: ignore[union-attr]
        if isinstance(pattern, Group):
            if isinstance(form, Group) and (form.opener == "#(") == (pattern.opener == "#("):
                return self._match_items(pattern.items, pattern.tail, form, use, matches)
            return False
        if self._is_literal(pattern):
            return isinstance(form, Name) and _same_meaning(pattern, self.scope, form, use)
        if pattern.text != "_":
            matches[pattern.identifier] = form
        return True

    def _match_items(
        self, patterns: Sequence[Form], tail: Form | None, form: Form, use: Scope, matches: Matches
    ) -> bool:
        if not isinstance(form, Group):
            return not patterns and tail is not None and self._match(tail, form, use, matches)
        items, used = form.items, len(patterns)
        repeated = next((i - 1 for i, p in enumerate(patterns) if i and self._is_ellipsis(p)), None)
        if repeated is not None:
            count = len(items) - len(patterns) + 2
            limits.spend_forms(max(0, count), form.span)
            turns: list[Matches] = [{} for _ in range(count)]
            pairs = zip(items[repeated:], turns, strict=False)
            if count < 0 or not all(self._match(patterns[repeated], f, use, m) for f, m in pairs):
                return False
            for variable, depth in self._variables(patterns[repeated]):
                matches[variable] = _Repeats([turn[variable] for turn in turns], depth + 1, turns)
            patterns = (*patterns[:repeated], *patterns[repeated + 2 :])
            items, used = (*items[:repeated], *items[repeated + count :]), len(items)
        if len(items) < len(patterns) or not (tail or (used == len(form.items) and not form.tail)):
            return False
        return all(
            self._match(pattern, item, use, matches)
            for pattern, item in zip(patterns, items, strict=False)
        ) and (tail is None or self._match(tail, _rest(form, used), use, matches))

    def _variables(self, form: Form, depth: int = 0) -> Iterator[tuple[Identifier, int]]:
        """Yield each name in `form`, and the number of ellipses that it stands under there."""
        if isinstance(form, Group):
            items = (*form.items, *([form.tail] if form.tail else []))
            for position, item in enumerate(items, 1):
                ellipses = takewhile(self._is_ellipsis, islice(items, position, None))
                yield from self._variables(item, depth + len(list(ellipses)))
        elif isinstance(form, Name) and not self._is_literal(form):
            yield from [] if form.text in ("_", self.ellipsis) else [(form.identifier, depth)]

    def _fill(
        self, form: Form, matches: Matches, expansion: Expansion, plain: bool = False
    ) -> Form:
        if isinstance(form, Atom):
            return Atom(form.value, expansion.span)
        if isinstance(form, Name):
            return _fill_name(form, matches, expansion)
        if not plain and len(form.items) == 2 and self._is_ellipsis(form.items[0]):
            return self._fill(form.items[1], matches, expansion, plain=True)
        items: list[Form] = []
        for position, item in enumerate(form.items):
            if plain or not self._is_ellipsis(item):
                turns = [matches]
                for following in form.items[position + 1 :]:
                    if plain or not self._is_ellipsis(following):
                        break
                    turns = [inner for turn in turns for inner in self._turns(item, turn)]
                limits.spend_forms(len(turns), expansion.span)
                items += (self._fill(item, turn, expansion, plain) for turn in turns)
        tail = self._fill(form.tail, matches, expansion, plain) if form.tail else None
        if isinstance(tail, Group) and tail.opener != "#(":
            items, tail = [*items, *tail.items], tail.tail
        if tail and not items:
            return tail
        return Group(tuple(items), expansion.span, form.opener, tail)

    def _turns(self, form: Form, matches: Matches) -> list[Matches]:
        """Return the matches for each turn of the ellipsis after `form`.

        A variable that the ellipses inside `form` use up is left to them, as `y` is in
        `((x y ...) ...)`, unless it was matched in step with one that this ellipsis takes.
        """
        found = [
            (name, held, depth)
            for variable, depth in self._variables(form)
            for name in (variable, _owner(variable))
            if isinstance(held := matches.get(name), _Repeats)
        ]
        taken = {id(held.ellipsis) for _, held, depth in found if held.depth > depth}
        repeated = {name: held.values for name, held, _ in found if id(held.ellipsis) in taken}
        if len({len(values) for values in repeated.values()}) != 1:
            raise syntax_error(form, "an ellipsis needs variables that repeat equally often")
        columns = zip(*repeated.values(), strict=True)
        return [matches | dict(zip(repeated, column, strict=True)) for column in columns]


def _owner(identifier: Identifier) -> Identifier:
    return respell(identifier, identifier.name.partition(".")[0] or identifier.name)


def _fill_name(name: Name, matches: Matches, expansion: Expansion) -> Form:
    variable = name.identifier if name.identifier in matches else _owner(name.identifier)
    if variable not in matches:
        return Name(Alias(name.identifier, expansion), expansion.span)
    matched, fields = matches[variable], name.text.removeprefix(variable.name)
    if isinstance(matched, _Repeats):
        raise syntax_error(name, f"{variable.name} repeats, so it needs an ellipsis after it")
    if not fields:
        return matched
    if not isinstance(matched, Name):
        raise syntax_error(matched, f"this macro reads {fields} of this, so it must be a name")
    return Name(respell(matched.identifier, matched.text + fields), matched.span)


def _rest(form: Group, count: int) -> Form:
    if form.tail and count >= len(form.items):
        return form.tail
    return Group(form.items[count:], form.span, tail=form.tail)


def _same_meaning(literal: Name, definition: Scope, name: Name, use: Scope) -> bool:
    expected, found = definition.lookup(literal.identifier), use.lookup(name.identifier)
    return expected is found and (expected is not None or is_name(name, literal.text))
