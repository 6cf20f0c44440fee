"""What a name can mean, and the scopes and modules in which it is looked up."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from eshkol_lang.errors import Source
from eshkol_lang.evaluator.nodes import Node
from eshkol_lang.places import Clock, Place
from eshkol_lang.syntax.forms import Alias, Form, Group, Identifier

if TYPE_CHECKING:
    from eshkol_lang.interpreter import Interpreter

UNSET = object()
"""The value of a variable whose definition has not run yet."""


@dataclass(eq=False)
class Local:
    """A variable in a frame. One that is `assigned` anywhere lives in a box."""

    name: str
    assigned: bool = False
    may_be_unset: bool = False


class Cell(Place):
    """A module's variable. A `fixed` one, which is built in, never changes."""

    __slots__ = ("born", "fixed", "module", "name", "value")

    def __init__(self, name: str, module: Module, value: Any = UNSET) -> None:
        self.name = name
        self.module = module
        self.value = value
        self.fixed = False
        self.born = Clock.now

    def contents(self) -> Sequence[Any]:
        return (self.value,)

    def restore(self, contents: Sequence[Any]) -> None:
        (self.value,) = contents


@dataclass(frozen=True, eq=False)
class Macro:
    transform: Callable[[Group, Scope], Form]


@dataclass(frozen=True, eq=False)
class Special:
    """A form that the expander knows. Its name alone stands for its `value`, if it has one."""

    expand: Callable[[Group, Scope], Node]
    value: Any = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Contextual:
    """A value that depends on the module that names it, such as `eval`."""

    make: Callable[[Module], Any]


@dataclass(frozen=True, eq=False)
class Widened(Contextual):
    """A name in a plugin's prelude that does all that `op` does. Requiring the op keeps it."""

    op: object


@dataclass(frozen=True, eq=False)
class Restricted:
    """A value that only source with the permission `needs` may name.

    Code cannot reach what it cannot name, so this one check covers macros and `eval` too.
    """

    needs: str
    value: Any


Binding = Local | Cell | Macro | Special | Contextual | Restricted


class Scope:
    """`types` are what `define-type` named here, and `declared` what `(: name type)` said."""

    def __init__(self, parent: Scope) -> None:
        self.parent: Scope | None = parent
        self.module: Module = parent.module
        self.names: dict[Identifier, Binding] = {}
        self.types: dict[str, Any] = {}
        self.declared: dict[str, Form] = {}

    def type_named(self, name: str) -> Any:
        if name in self.types or self.parent is None:
            return self.types.get(name)
        return self.parent.type_named(name)

    def lookup(self, identifier: Identifier) -> Binding | None:
        scope = self
        while scope.parent is not None:
            if identifier in scope.names:
                return scope.names[identifier]
            scope = scope.parent
        if isinstance(identifier, Alias):
            return identifier.expansion.scope.lookup(identifier.original)
        return self.module.find(identifier.name)

    def home(self, identifier: Identifier) -> Module:
        """Return the module in whose text `identifier` was written."""
        if isinstance(identifier, Alias):
            return identifier.expansion.scope.home(identifier.original)
        return self.module

    def bind(self, identifier: Identifier, binding: Binding) -> None:
        self.names[identifier] = binding

    def local(self, identifier: Identifier) -> Local:
        variable = Local(identifier.name)
        self.bind(identifier, variable)
        return variable

    def visible(self) -> Iterator[str]:
        yield from (identifier.name for identifier in self.names)
        yield from self.parent.visible() if self.parent else ()


class Module(Scope):
    """The outermost scope: its own definitions, over those that it imports."""

    def __init__(self, interpreter: Interpreter, source: Source) -> None:
        self.parent, self.module, self.names = None, self, {}
        self.types, self.declared = interpreter.types, {}
        self.interpreter = interpreter
        self.source = source
        self.own: dict[str, Binding] = {}
        self.imported: dict[str, Binding] = {}
        self.provided: dict[str, Form] | None = None
        self.required: set[str] = set()
        self.undefined: dict[str, Cell] = {}
        self.neighbours: dict[str, Scope] = {}

    def find(self, name: str) -> Binding | None:
        return self.own.get(name) or self.imported.get(name) or self.interpreter.preloaded(name)

    def bind(self, identifier: Identifier, binding: Binding) -> None:
        self.own[identifier.name] = binding

    def adopt(self, bindings: dict[str, Binding]) -> None:
        """Import `bindings`, also for the code that named one of them before now."""
        self.imported |= bindings
        for name in bindings.keys() & self.undefined.keys():
            early, binding = self.undefined[name], bindings[name]
            if isinstance(binding, Cell) and early.value is UNSET:
                early.value = binding.value

    def placeholder(self, name: str) -> Cell:
        """Return the cell that a later definition of `name` would fill."""
        return self.undefined.setdefault(name, Cell(name, self))

    def note_neighbours(self, name: str, scope: Scope) -> None:
        """Remember where an undefined name was used, to suggest a local name if it stays so."""
        self.neighbours.setdefault(name, scope)

    def declare(self, name: str) -> Cell:
        """Return this module's own cell for `name`. Until defined, it holds what it shadows."""
        binding = self.own.get(name) or self.imported.get(name)
        if isinstance(binding, Cell) and binding.module is self:
            return binding
        binding = binding or (None if self.source.library else self.interpreter.preloaded(name))
        cell = self.own[name] = self.placeholder(name)
        if isinstance(binding, Cell):
            cell.value = binding.value
        return cell

    def visible(self) -> Iterator[str]:
        names = *self.own, *self.imported, *self.interpreter.preloaded_names()
        return (name for name in names if not name.startswith("%"))
