"""A function's body: which values get a name, what it is, and which nest in their user."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from eshkol_lang.syntax.forms import Atom, Form, Group, starts_with
from eshkol_lang.syntax.layout import flat
from eshkol_port.porting.names import Namespace
from eshkol_port.porting.spelling import brackets, form, name

_EXPRESSION_WIDTH = 76


@dataclass(eq=False)
class Variable:
    """Stands in an `Atom` until it is named. One that `stays` is never nested in its reader.

    A parameter, of the function or of a `lambda` in it, has no value.
    """

    wanted: str
    value: Form | None = None
    stays: bool = False

    def __str__(self) -> str:
        return self.wanted


@dataclass(frozen=True)
class Element:
    """One element of a variable that holds a list."""

    variable: Variable
    position: int

    def __str__(self) -> str:
        return f"{self.variable}.{self.position}"


def assemble(
    variables: Sequence[Variable], result: Form, given: Mapping[Variable, str], names: Namespace
) -> Form:
    """Return `result` inside the bindings that it needs. `given` are the parameters' names."""
    uses = Counter(v for each in (*(v.value for v in variables), result) for v in _reads(each))
    bound: dict[Variable, Form] = {}

    def nest(expression: Form) -> Form:
        """Put in the values that only this expression reads, shortest first, while they fit."""
        is_bare = isinstance(expression, Atom) and isinstance(expression.value, Variable)
        repeated = _read_in_lambdas(expression)
        candidates = [
            v for v in _reads(expression) if v in bound and uses[v] == 1 and v not in repeated
        ]
        for variable in sorted(candidates, key=lambda v: len(flat(bound[v]))):
            trial = _substituted(expression, {variable: bound[variable]})
            if is_bare or (not variable.stays and len(flat(trial)) <= _EXPRESSION_WIDTH):
                expression = trial
                del bound[variable]
        return expression

    for variable in variables:
        assert variable.value is not None
        bound[variable] = nest(variable.value)
    return _named(bound, nest(result), {v: name(text) for v, text in given.items()}, names)


def _named(
    bound: Mapping[Variable, Form], result: Form, known: dict[Variable, Form], names: Namespace
) -> Form:
    """Name each variable. A name is free again once its last reader has run."""
    last_reader = {read: each for each, value in bound.items() for read in _reads(value)}
    for read in _reads(result):
        last_reader.pop(read, None)

    def spelled(expression: Form) -> Form:
        reads = dict.fromkeys(_reads(expression))
        inner = Namespace(flat(known[v]) for v in _read_in_lambdas(expression) if v in known)
        own = {v: name(inner.claim(v.wanted, "in", "-")) for v in reads if v not in known}
        return _substituted(expression, {v: known[v] for v in reads if v in known} | own)

    bindings = []
    for variable, value in bound.items():
        expression = spelled(value)
        for read in _reads(value):
            if read in known and last_reader.get(read) is variable:
                names.release(flat(known[read]))
        known[variable] = name(names.claim(variable.wanted, "out", "-"))
        bindings.append(brackets(known[variable], expression))
    if not bindings:
        return spelled(result)
    return form("let*" if bindings[1:] else "let", Group(tuple(bindings)), spelled(result))


def _reads(expression: Form | None) -> Iterator[Variable]:
    if isinstance(expression, Group):
        for item in expression.items:
            yield from _reads(item)
    elif isinstance(expression, Atom) and isinstance(expression.value, Variable | Element):
        value = expression.value
        yield value.variable if isinstance(value, Element) else value


def _read_in_lambdas(expression: Form) -> set[Variable]:
    if starts_with(expression, "lambda"):
        return set(_reads(expression))
    items = expression.items if isinstance(expression, Group) else ()
    return {variable for item in items for variable in _read_in_lambdas(item)}


def _substituted(expression: Form, forms: Mapping[Variable, Form]) -> Form:
    if isinstance(expression, Group):
        return replace(expression, items=tuple(_substituted(i, forms) for i in expression.items))
    value = expression.value if isinstance(expression, Atom) else None
    if isinstance(value, Element) and value.variable in forms:
        return name(f"{flat(forms[value.variable])}.{value.position}")
    return forms.get(value, expression) if isinstance(value, Variable) else expression
