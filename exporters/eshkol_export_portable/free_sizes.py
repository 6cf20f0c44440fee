"""Free sizes as arithmetic on the sizes of the inputs, each of which is 1 or more."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress

from eshkol_export_portable.terms import Lacking, Term
from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import sizes
from eshkol_lang.tensors.sizes import Dim, Factor, Monomial, Shape, Size, Variable

_PROCEDURES = {"min": "min", "max": "max", "broadcast": "max", "floor-quotient": "quotient-down"}
# These could make a tensor without elements, which the helpers do not allow for.
_SET_SIZES = {ops.slice_, ops.split, ops.reshape, ops.expand, ops.tile, ops.full, ops.arange}


class FreeSizes:
    """The code for each size, and for the checks of what the graph takes for granted."""

    def __init__(self, equations: Iterable[tuple[Dim, Dim]]) -> None:
        self._variables: dict[Factor, Term] = {}
        self._equations = list(equations)
        self._doubtful: list[Dim] = []

    def is_new(self, size: Dim) -> bool:
        factor = size.factor if isinstance(size, Size) else None
        return isinstance(factor, Variable) and factor not in self._variables

    def define(self, size: Dim, term: Term) -> None:
        assert isinstance(size, Size)
        assert size.factor is not None
        self._variables[size.factor] = term

    def settle(self, node: Node) -> None:
        """Define the sizes that the op's rule left open, and note what it left unchecked."""
        shape = node.tensors[0].shape
        if node.op is ops.slice_ and node.call["bounds"] == (-1, None, -1):
            self._define_as(shape, node.call["x"].shape)
        if node.op is ops.reshape:
            # The rule allows for a size that turns out 0 or -1, and the checks do not.
            self._define_as(shape, node.call["shape"])
            self._doubtful += [size for size in node.call["shape"] if isinstance(size, Size)]
        if node.op in (ops.reshape, ops.squeeze, ops.split):
            count = sum(sizes.product(y.shape) for y in node.tensors)
            self._equations.append((sizes.product(node.call["x"].shape), count))
        if node.op in _SET_SIZES:
            self._doubtful += [size for y in node.tensors for size in y.shape]

    def excuse(self, node: Node) -> None:
        """Give the sizes of a refused node any value, so that their users are not refused too."""
        for value in node.values:
            shape = (value,) if isinstance(value, Size) else value.shape
            self._define_as(shape, (1,) * len(shape))

    def _define_as(self, shape: Shape, known: Shape) -> None:
        for size, value in zip(shape, known, strict=True):
            if self.is_new(size):
                self.define(size, self.term(value))

    def checks(self) -> list[Term]:
        found: list[Term] = [
            ("check-positive", self.term(x)) for x in self._doubtful if not _is_positive(x)
        ]
        for equation in self._equations:
            with suppress(Lacking):  # Only a node that was removed as dead can have such a size.
                left, right = map(self.term, equation)
                found += [] if left == right else [("check-equal", left, right)]
        return list(dict.fromkeys(found))

    def term(self, size: Dim) -> Term:
        if not isinstance(size, Size):
            return int(size)
        added = [self._product(m, count) for m, count in size.terms.items() if count > 0]
        taken = [self._product(m, -count) for m, count in size.terms.items() if count < 0]
        total = _joined("+", added or [0])
        return ("-", total, *taken) if taken else total

    def _product(self, monomial: Monomial, count: int) -> Term:
        factors = [self._factor(factor) for factor in monomial]
        return _joined("*", factors if count == 1 and factors else [count, *factors])

    def _factor(self, factor: Factor) -> Term:
        if isinstance(factor, Variable):
            if factor not in self._variables:
                raise Lacking("a size that does not follow from the sizes of the inputs")
            return self._variables[factor]
        procedure = _PROCEDURES[factor.operator]
        if procedure == "quotient-down" and all(map(sizes.is_natural, factor.operands)):
            procedure = "quotient"
        return (procedure, *map(self.term, factor.operands))


def _is_positive(size: Dim) -> bool:
    """Return whether `size` is plainly 1 or more, if the variables are."""
    if not isinstance(size, Size):
        return size > 0
    return min(size.terms.values()) > 0 and all(
        isinstance(factor, Variable)
        or (factor.operator != "floor-quotient" and all(map(_is_positive, factor.operands)))
        for monomial in size.terms
        for factor in monomial
    )


def _joined(procedure: str, operands: list[Term]) -> Term:
    return (procedure, *operands) if operands[1:] else operands[0]
