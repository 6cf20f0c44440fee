"""A recorded graph as a JAX function, whose free sizes are JAX's symbolic ones."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from eshkol_lang.errors import EshkolError
from eshkol_lang.graph.control import BRANCH, LOOP, SCAN
from eshkol_lang.graph.graph import Graph, Node
from eshkol_lang.places import TraceStopped
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.containers import Container, full_type
from eshkol_lang.tensors.op import Call, compute, handling
from eshkol_lang.tensors.sizes import Dim, Factor, Formula, Size
from eshkol_lang.transforms.lowering.symbols import Symbols

Known = ChainMap[Any, Any]

_FORMULAS: dict[str, Any] = {
    "floor-quotient": jnp.floor_divide,
    "min": jnp.minimum,
    "max": jnp.maximum,
}


FIX_THEM = "fix the sizes in the signature of forward, or export to ONNX"


def unsupported(what: str, node: Node | None, hint: str = "export to ONNX instead") -> EshkolError:
    message = f"StableHLO cannot hold {what}"
    return EshkolError("unsupported", message, span=node.span if node else None, hint=hint)


def _require_tensors(values: Iterable[Abstract], node: Node | None) -> None:
    for value in values:
        if isinstance(value, Container) or value.dtype == dtypes.STRING:
            raise unsupported(f"a value of the type {full_type(value)}", node)


class Replay:
    """As in `model.apply`, a check that fails spoils the outputs."""

    def __init__(self, graph: Graph) -> None:
        nodes = graph.all_nodes()
        _require_tensors(graph.inputs.values(), None)
        for node in nodes:
            _require_tensors(node.tensors, node)
            if node.op.is_foreign or node.op.is_random:
                how = "runs outside XLA" if node.op.is_foreign else "draws random numbers"
                raise unsupported(f"{node.op.name}, which {how}", node)
        shapes = [x.shape for x in graph.inputs.values()]
        settings = [(*node.call.arguments.values(), *node.sizes) for node in nodes]
        self._graph, self.symbols = graph, Symbols((shapes, settings), graph.equations)

    def types(self) -> list[jax.ShapeDtypeStruct]:
        inputs = self._graph.inputs.values()
        return [jax.ShapeDtypeStruct(self.symbols.to_jax(x.shape), x.dtype) for x in inputs]

    def __call__(self, *inputs: Any) -> list[Any]:
        weights = {value: weight.array for value, weight in self._graph.weights.items()}
        with handling(compute):  # No op may then choose an algorithm that suits only this machine.
            outputs, is_valid = self._run(self._graph, inputs, ChainMap(weights))
        return outputs if is_valid is True else failures.poisoned(outputs, is_valid)

    def _run(self, graph: Graph, inputs: Sequence[Any], outer: Known) -> tuple[list[Any], Any]:
        """Return the outputs, and whether every check held."""
        known = outer.new_child(dict(zip(graph.inputs.values(), inputs, strict=True)))
        is_valid: Any = True
        for node in graph.nodes:
            results, held = self._result(node, known)
            known.update(zip(node.values, results, strict=True))
            is_valid = is_valid & held
        return [jnp.asarray(self._read(x, known)) for x in graph.outputs.values()], is_valid

    def _result(self, node: Node, known: Known) -> tuple[list[Any], Any]:
        try:
            call = node.call.map_tensors(lambda _, x: self._read(x, known))
            if node.op in _CONTROL:
                return _CONTROL[node.op](self, call, known)
            return self._computed(call, node)
        except TraceStopped:
            raise unsupported(f"{node.op.name} here, whose shape depends on values", node) from None
        except Exception as error:  # JAX and the ops object to a free size in many ways.
            is_placed = isinstance(error, EshkolError) and error.span
            if is_placed or not (self.symbols or node.op in _CONTROL):
                raise
            what = "whose shapes vary" if node.op in _CONTROL else "with these sizes free"
            raise unsupported(f"this {node.op.name}, {what}", node, FIX_THEM) from None

    def _computed(self, call: Call, node: Node) -> tuple[list[Any], Any]:
        if isinstance(node.result, Size):
            return [jnp.asarray(call["x"], int).reshape(())], True
        arguments = {name: self.symbols.to_jax(x) for name, x in call.arguments.items()}
        result, failure = failures.collect(lambda: compute(Call(call.op, arguments)))
        return jax.tree.leaves(result), failure is None or failure.code == 0

    def _read(self, value: Any, known: Known) -> Any:
        if value.content is None:
            return known[value]
        if not value.holds_sizes:
            return value.content
        sizes = (self._number(each, known) for each in value.content.flat)
        return jnp.stack([jnp.asarray(x, value.dtype) for x in sizes]).reshape(value.shape)

    def _number(self, size: Dim, known: Known) -> Any:
        """A counter, or an integer read out of a tensor, serves as a number but not as a size."""
        if not isinstance(size, Size):
            return size

        def factor_of(factor: Factor) -> Any:
            if (alone := Size({(factor,): 1})) in known:
                return known[alone]
            if isinstance(factor, Formula) and factor.operator in _FORMULAS:
                operands = (self._number(each, known) for each in factor.operands)
                return reduce(_FORMULAS[factor.operator], operands)
            return jnp.asarray(self.symbols.to_jax(alone))

        return sum(n * math.prod(map(factor_of, each)) for each, n in size.terms.items())

    def _branch(self, call: Call, known: Known) -> Any:
        def side(graph: Graph) -> Any:
            return lambda: self._run(graph, (), known)

        return lax.cond(call["test"], side(call["then"]), side(call["otherwise"]))

    def _scan(self, call: Call, known: Known) -> Any:
        count = len(call["states"])

        def turn(carried: Any, rows: Any) -> Any:
            results, held = self._run(call["body"], (*carried[0], *rows), known)
            return (results[:count], carried[1] & held), results[count:]

        start = [*call["states"]], jnp.asarray(True)
        (states, held), rows = lax.scan(turn, start, call["sequences"], reverse=call["reverse"])
        return [*states, *rows], held

    def _loop(self, call: Call, known: Known) -> Any:
        count, going = call["count"], call["going"]

        def goes_on(carried: Any) -> Any:
            return carried[1] if count is None else carried[1] & (carried[0] < count)

        def turn(carried: Any) -> Any:
            number, more, states, was_valid = carried
            results, held = self._run(call["body"], (number, *states), known)
            more, *results = [more, *results] if going is None else results
            return number + 1, more, results, was_valid & held

        yes = jnp.asarray(True)
        start = jnp.zeros((), int), yes if going is None else going, [*call["states"]], yes
        return lax.while_loop(goes_on, turn, start)[2:]


_CONTROL = {BRANCH: Replay._branch, SCAN: Replay._scan, LOOP: Replay._loop}
