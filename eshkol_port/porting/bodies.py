"""A function's body: which values get a name, what it is, and which nest in their user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from eshkol_lang.syntax.forms import Atom, Form, Group, starts_with
from eshkol_lang.syntax.layout import flat, must_break
from eshkol_port.porting.names import Namespace
from eshkol_port.porting.spelling import brackets, form, name

_EXPRESSION_WIDTH = 76


@dataclass(eq=False)
class Variable:
    """Stands in an `Atom` until it is named. One that `stays` is never nested in its reader.

    A parameter, of the function or of a `lambda` or a loop in it, has no value. Nor has one of
    the `parts` of another, which name the elements of a list.
    """

    wanted: str
    value: Form | None = None
    stays: bool = False
    parts: list[Variable] = field(default_factory=list)

    def __str__(self) -> str:
        return self.wanted


@dataclass(frozen=True)
class Element:
    """What lies at a dotted `path` in a variable that holds a list or a record."""

    variable: Variable
    path: str

    def __str__(self) -> str:
        return f"{self.variable}.{self.path}"


@dataclass(frozen=True)
class _Binding:
    variable: Variable

    def __str__(self) -> str:
        return str(self.variable)


def binding(variable: Variable) -> Atom:
    """Return what stands where a `lambda` or a named `let` binds `variable`."""
    return Atom(_Binding(variable))


def assemble(variables: Sequence[Variable], result: Form) -> Form:
    """Return `result` inside the bindings that it needs."""
    uses = Counter(v for each in (*(v.value for v in variables), result) for v in _reads(each))
    bound: dict[Variable, Form] = {}

    def nest(expression: Form) -> Form:
        """Put in the values that only this expression reads, shortest first, while they fit."""
        is_bare = isinstance(expression, Atom) and isinstance(expression.value, Variable)
        if len(flat(_first_part(expression))) > 2 * _EXPRESSION_WIDTH:
            return expression
        deferred = _read_later(expression)
        candidates = [
            v for v in _reads(expression) if v in bound and uses[v] == 1 and v not in deferred
        ]
        for variable in sorted(candidates, key=lambda v: len(flat(bound[v]))):
            trial = _substituted(expression, {variable: bound[variable]})
            fits = len(flat(_first_part(trial))) <= _EXPRESSION_WIDTH
            if is_bare or (fits and not variable.stays and not must_break(bound[variable])):
                expression = trial
                del bound[variable]
        return expression

    for variable in variables:
        assert variable.value is not None
        bound[variable] = nest(variable.value)
    result = nest(result)

    def target(variable: Variable) -> Form:
        parts = [binding(part) if uses[part] else name("_") for part in variable.parts]
        return brackets(*parts) if parts else binding(variable)

    bindings = Group(tuple(brackets(target(each), value) for each, value in bound.items()))
    return form("let*" if len(bound) > 1 else "let", bindings, result) if bound else result


def _parts(expression: Form) -> tuple[Sequence[Form], Sequence[Form]]:
    """Return the parts that are evaluated at once, and those that may be later, or never."""
    items = expression.items if isinstance(expression, Group) else ()
    is_loop = starts_with(expression, "let") and isinstance(items[1], Atom)
    first = (
        3 if is_loop else 2 if any(starts_with(expression, h) for h in ("if", "lambda")) else None
    )
    return (items[:first], items[first:]) if first else (items, ())


def _first_part(expression: Form) -> Form:
    if not isinstance(expression, Group):
        return expression
    return replace(expression, items=tuple(map(_first_part, _parts(expression)[0])))


def _read_later(expression: Form) -> set[Variable]:
    now, later = _parts(expression)
    return {v for part in later for v in _reads(part)} | {v for p in now for v in _read_later(p)}


def _reads(expression: Form | None) -> Iterator[Variable]:
    if isinstance(expression, Group):
        for item in expression.items:
            yield from _reads(item)
    elif isinstance(expression, Atom) and isinstance(expression.value, Variable | Element):
        value = expression.value
        yield value.variable if isinstance(value, Element) else value


def _substituted(expression: Form, forms: Mapping[Variable, Form]) -> Form:
    if isinstance(expression, Group):
        return replace(expression, items=tuple(_substituted(i, forms) for i in expression.items))
    value = expression.value if isinstance(expression, Atom) else None
    return forms.get(value, expression) if isinstance(value, Variable) else expression


class Naming:
    """Gives each variable a name that hides no `reserved` one, and none that is still read."""

    def __init__(self, given: Mapping[Variable, str], reserved: Collection[str]) -> None:
        self.names, self.reserved = dict(given), reserved

    def __call__(self, expression: Form) -> Form:
        match expression:
            case Atom(value=Variable() as variable) | Atom(value=_Binding(variable)):
                return name(self.names[variable])
            case Atom(value=Element(variable, path)):
                return name(f"{self.names[variable]}.{path}")
            case Group(items=[_, Group() as bindings, body]) if _is_let(expression):
                self._name_in_turn(bindings, body)
            case Group(items=[_, *header, body]) if _binds(expression):
                free = self._namespace([body])
                for variable in _bound_by(header):
                    self.names[variable] = free.claim(variable.wanted, "in", "-")
        if not isinstance(expression, Group):
            return expression
        return replace(expression, items=tuple(map(self, expression.items)))

    def _namespace(self, forms: Sequence[Form]) -> Namespace:
        read = (self.names[v] for each in forms for v in _reads(each) if v in self.names)
        return Namespace([*self.reserved, *read])

    def _name_in_turn(self, bindings: Group, body: Form) -> None:
        """A name is free again once its last reader has run."""
        free = self._namespace([bindings, body])
        pairs = [each.items for each in bindings.items if isinstance(each, Group)]
        last_reader = {v: value for _, value in [*pairs, (body, body)] for v in _reads(value)}
        for bound, value in pairs:
            for read in _reads(value):
                if read in self.names and last_reader[read] is value:
                    free.release(self.names[read], keeping=self.reserved)
            for variable in _bound_by(bound.items if isinstance(bound, Group) else [bound]):
                self.names[variable] = free.claim(variable.wanted, "out", "-")


def _is_let(expression: Form) -> bool:
    return starts_with(expression, "let") or starts_with(expression, "let*")


def _binds(expression: Form) -> bool:
    return starts_with(expression, "let") or starts_with(expression, "lambda")


def _bound_by(forms: Sequence[Form]) -> Iterator[Variable]:
    for each in forms:
        if isinstance(each, Atom) and isinstance(each.value, _Binding):
            yield each.value.variable
        elif isinstance(each, Group):
            yield from _bound_by(each.items[:1] if each.opener == "[" else each.items)
