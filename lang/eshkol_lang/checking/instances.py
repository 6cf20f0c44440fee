"""The most general value of a type, on which an annotated function is tried."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from eshkol_lang.checking.values import any_real, any_truth, unknown
from eshkol_lang.data import Record, Tensor, Unknown, Values, make_list
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import wrong_count
from eshkol_lang.signatures import types
from eshkol_lang.signatures.bindings import Bindings, Computed
from eshkol_lang.signatures.patterns import Axes, Extent, TensorPattern, as_binding
from eshkol_lang.signatures.types import FunctionOf, Subject, Type
from eshkol_lang.syntax.forms import Name
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Shape


class Instances:
    """A variable that `found` lacks gets a value there. An unknown shape gets `rank` axes.

    Having chosen a rank or a dtype, it says so in `guesses`. `perform` notes an effect.
    """

    def __init__(self, found: Bindings, rank: int | None, perform: Callable[[str], None]) -> None:
        self.found, self.rank, self.perform = found, rank, perform
        self.guesses: set[str] = set()
        self.has_invented = False

    def of(self, type_: Type, name: str) -> Any:
        match type_:
            case types.TensorOf(pattern):
                return self._tensor(pattern, name)
            case types.RecordOf(fields, _, record):
                made = {key: self.of(each, f"{name}.{key}") for key, each in fields.items()}
                return Record(made, record or name, is_typed=bool(record))
            case types.ListOf(item, int(length)):
                return make_list([self.of(item, f"{name}.{n}") for n in range(length)])
            case types.Several(items):
                return Values(tuple(self.of(each, name) for each in items))
            case types.Wrapping(inner) | types.Maybe(inner):
                return self.of(inner, name)
            case FunctionOf():
                return Stand(name, type_, self)
        if type_ is types.NATURAL or type_ is types.INTEGER:
            return sizes.variable(name, signed=type_ is types.INTEGER)
        if type_ is types.NUMBER or type_ is types.BOOLEAN:
            return any_real() if type_ is types.NUMBER else any_truth()
        return unknown(f"the type of {name} does not give its shapes")

    def _tensor(self, pattern: TensorPattern, name: str) -> Any:
        try:
            dtype = pattern.dtype or self._part(pattern.element, self._guess_dtype)
            shape = [size for extent in pattern.shape or () for size in self._axes(extent)]
        except _Undetermined:
            return unknown(f"the type of {name} does not give its rank and dtype")
        return Tensor(Abstract(dtype, tuple(shape)))

    def _axes(self, extent: Extent) -> Shape:
        if extent is ...:
            return (
                self.found.batches[0] if self.found.batches else self._value(..., self._guess_shape)
            )
        if isinstance(extent, Axes):
            return self._part(extent.source, self._guess_shape)
        return (extent if isinstance(extent, int) else self._part(extent, sizes.variable),)

    def _part(self, part: Name | Computed | None, fresh: Callable[[str], Any]) -> Any:
        if isinstance(part, Name):
            return self._value(part.identifier, fresh)
        known = as_binding(self.found.compute(part)) if part else None
        if part and known is None and fresh is not sizes.variable:
            raise _Undetermined
        self.has_invented |= known is None
        return fresh("?") if known is None else known

    def _value(self, variable: Hashable, fresh: Callable[[str], Any]) -> Any:
        if variable not in self.found.values:
            self.has_invented = True
            self.found.values[variable] = fresh(getattr(variable, "name", "batch")), ""
        return self.found.values[variable][0]

    def _guess_shape(self, name: str) -> Shape:
        if self.rank is None:
            raise _Undetermined
        self.guesses.add("rank")
        return tuple(
            sizes.variable(name if name == "?" else f"{name}{n}") for n in range(self.rank)
        )

    def _guess_dtype(self, _: str) -> dtypes.DType:
        if self.rank is None:
            raise _Undetermined
        self.guesses.add("dtype")
        return dtypes.F32


class _Undetermined(Exception):
    pass


class Stand(Procedure):
    """A procedure of which only the type is known."""

    def __init__(self, name: str, type_: FunctionOf, maker: Instances) -> None:
        self.name, self.type, self.maker = name, type_, maker

    def enter(self, arguments: Sequence[Any], k: Frame) -> Step:
        count, found = len(self.type.parameters), self.maker.found.copy()
        if len(arguments) != count:
            raise wrong_count(self.name, count, count, len(arguments))
        for position, (type_, value) in enumerate(
            zip(self.type.parameters, arguments, strict=True)
        ):
            type_.match(value, Subject(f"argument {position + 1} of {self.name}"), found)
        found.finish()
        for effect in (*row.allowed(found), *row.variables) if (row := self.type.row) else ():
            self.maker.perform(effect)
        result = Instances(found, None, self.maker.perform).of(
            self.type.result, f"{self.name}'s result"
        )
        return machine.give(Unknown() if self.type.result is types.ANY else result, k)
