"""Free sizes as JAX's symbolic ones, and back."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

from jax import core, export

from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.sizes import Dim, Factor, Formula, Size, Variable

_TO_JAX: dict[str, Callable[[Any, Any], Any]] = {
    "floor-quotient": operator.floordiv,
    "min": core.min_dim,
    "max": core.max_dim,
}
_FROM_JAX: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: lambda base, exponent: sizes.product([base] * exponent),
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": sizes.minimum,
    "max": sizes.maximum,
}


def _variables(part: Any) -> Iterator[Variable]:
    if isinstance(part, Variable):
        yield part
    elif isinstance(part, Size | Formula):
        yield from _variables(list(part.terms) if isinstance(part, Size) else part.operands)
    elif isinstance(part, list | tuple):
        for each in part:
            yield from _variables(each)


def _factor(size: Dim) -> Factor | None:
    return size.factor if isinstance(size, Size) else None


class Symbols:
    """The sizes that occur in `material`. JAX is told the `equations` that it can use."""

    def __init__(self, material: Any, equations: Sequence[tuple[Dim, Dim]]) -> None:
        found = dict.fromkeys(_variables([material, equations]))
        self._sizes = {f"size{n}": Size({(variable,): 1}) for n, variable in enumerate(found)}
        self._names = {size.factor: name for name, size in self._sizes.items()}
        self._equals: dict[Factor | None, Dim] = {}
        caps = []
        for pair in equations:
            for left, right in (map(self._resolved, pair), map(self._resolved, pair[::-1])):
                factor = _factor(left)
                if isinstance(factor, Variable) and factor not in _variables(right):
                    self._equals[factor] = right
                    break
                if (
                    isinstance(factor, Formula)
                    and factor.operator == "min"
                    and right in factor.operands
                ):
                    caps += [(right, cap) for cap in factor.operands if isinstance(cap, int)]
        self._scope = export.SymbolicScope()
        self._scope = export.SymbolicScope([f"{self.to_jax(size)} <= {cap}" for size, cap in caps])

    def __len__(self) -> int:
        return len(self._sizes)

    def _resolved(self, size: Dim) -> Dim:
        while _factor(size) in self._equals:
            size = self._equals[_factor(size)]
        return size

    def to_jax(self, setting: Any) -> Any:
        if isinstance(setting, tuple):
            return tuple(map(self.to_jax, setting))
        if not isinstance(setting, Size):
            return setting
        terms = setting.terms.items()
        return sum(reduce(operator.mul, map(self._to_factor, factors), n) for factors, n in terms)

    def _to_factor(self, factor: Factor) -> Any:
        if factor in self._equals:
            return self.to_jax(self._equals[factor])
        if isinstance(factor, Variable) and not factor.signed:
            return export.symbolic_shape(self._names[factor], scope=self._scope)[0]
        if isinstance(factor, Formula) and factor.operator in _TO_JAX:
            return reduce(_TO_JAX[factor.operator], self.to_jax(factor.operands))
        raise EshkolError(
            "unsupported",
            f"the gradient depends on what the size {factor} turns out to be",
            hint="give sizes that must be equal one name, or fix them",
        )

    def from_jax(self, setting: Any) -> Any:
        if type(setting) in (tuple, list):
            return tuple(map(self.from_jax, setting))
        if not export.is_symbolic_dim(setting):
            return setting
        return self._read(ast.parse(str(setting).replace("^", "**"), mode="eval").body)

    def _read(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return self._sizes[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._read(operand)
            case ast.BinOp(left, sign, right):
                return _FROM_JAX[type(sign)](self._read(left), self._read(right))
            case ast.Call(ast.Name(function), operands):
                return _FROM_JAX[function](*map(self._read, operands))
        return ast.literal_eval(node)

    def renamed(self, message: str) -> str:
        """Return the first line of a message of JAX's, with the sizes' own names."""
        line = message.partition("\n")[0]
        return re.sub(r"size\d+", lambda name: str(self._sizes.get(name[0], name[0])), line)
