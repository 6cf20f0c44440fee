"""A jaxpr as a graph: its calls, loops and branches, and the arrays that it closes over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr

from eshkol_import_jax import indexing, layers  # noqa: F401  They fill the table.
from eshkol_import_jax.primitives import PRIMITIVES, Unsupported
from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.graph import control
from eshkol_lang.graph.graph import Graph, Weight
from eshkol_lang.ops.inference import LITERAL_LIMIT
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import Abstract, literal
from eshkol_lang.transforms.lowering.jaxprs import CALLS, Lowering, scan_counts
from eshkol_lang.transforms.lowering.symbols import Symbols
from eshkol_port.model.port import Blocked
from eshkol_port.rewriting.patterns import scalar

_JAX = str(Path(jax.__file__).parent)

# Functions of `jax.nn`, which take a tensor and perhaps a number.
_ACTIVATIONS: dict[str, Callable[..., Abstract]] = {
    "relu": ops.relu,
    "softplus": ops.softplus,
    "silu": ops.silu,
    "mish": ops.mish,
    "hard_silu": ops.hard_swish,
    "elu": ops.elu,
    "leaky_relu": ops.leaky_relu,
}


class Translation(Lowering):
    """`subject` is what messages call the model, and `notes` are for its owner."""

    def __init__(self, symbols: Symbols, graph: Graph, subject: str) -> None:
        super().__init__(symbols)
        self.graph, self.subject, self.notes = graph, subject, dict[str, None]()
        self._constants: dict[int, tuple[Any, Abstract]] = {}
        self._flow = {"scan": self._scan, "cond": self._cond, "while": self._while}

    def run(self, closed: ClosedJaxpr, operands: Sequence[Any]) -> list[Abstract]:
        """Flax splits random keys that nothing reads, even in loops, so dead code goes first."""
        jaxpr, _ = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)
        known = {*CALLS, *self._flow, *PRIMITIVES}
        if unknown := [*dict.fromkeys(name for name in _primitives(jaxpr) if name not in known)]:
            is_random = any(name.startswith("random_") for name in unknown)
            hint = "port it without dropout and other random draws" if is_random else None
            blockers = [f"the primitive {name} is not supported" for name in unknown]
            raise Blocked(f"{self.subject} cannot be ported", blockers, hint)
        return self.evaluate(ClosedJaxpr(jaxpr, closed.consts), operands)

    def constant(self, value: Any, dtype: dtypes.DType | None = None) -> Any:
        if jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key):
            return None
        array = np.array(value, dtype)
        if array.size <= LITERAL_LIMIT:
            return literal(array)
        if id(value) not in self._constants:  # Holding the value keeps its id from being reused.
            stored = Abstract(array.dtype, array.shape)
            name = f"captured.{len(self._constants)}"
            self.graph.weights[stored] = Weight(name, array, "constant")
            self._constants[id(value)] = value, stored
            self.notes["the arrays that the code closes over, p.captured, do not train"] = None
        return self._constants[id(value)][1]

    def lower(self, equation: JaxprEqn, operands: list[Abstract], wanted: list[bool]) -> list[Any]:
        name = equation.primitive.name
        if name in CALLS:
            return self._call(equation, operands) or super().lower(equation, operands, wanted)
        if name in self._flow:
            return self._flow[name](operands, **equation.params)  # type: ignore[operator]
        try:
            return self.apply(PRIMITIVES[name], equation, operands)
        except (Unsupported, EshkolError) as error:
            detail = error.message if isinstance(error, EshkolError) else error
            blocker = f"the primitive {name} is not supported in this form: {detail}"
            raise Blocked(f"{self.subject} cannot be ported", [blocker]) from None

    def _call(self, equation: JaxprEqn, operands: list[Abstract]) -> list[Abstract] | None:
        """Return the result of a function of JAX's own that is one op."""
        body = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
        source = getattr(body, "jaxpr", body).debug_info
        if not (source.func_filename or "").startswith(_JAX):
            if equation.primitive.name.startswith("custom_"):
                self.notes[
                    f"the custom gradient of {source.func_name} is not ported:"
                    " the port differentiates what that computes"
                ] = None
            return None
        op = _ACTIVATIONS.get(source.func_name)
        if not (
            op
            and _is_as_written(getattr(body, "jaxpr", body))
            and dtypes.is_float(operands[0].dtype)
        ):
            return None
        x, *settings = operands
        numbers = [None if each.ndim else scalar(each) for each in settings]
        return None if None in numbers else [op(x, *numbers)]

    def _scan(self, operands: list[Abstract], jaxpr: ClosedJaxpr, **given: Any) -> list[Abstract]:
        constants, carried = scan_counts(given)
        shared, states = operands[:constants], operands[constants : constants + carried]
        sequences = operands[constants + carried :]
        turns = [] if sequences else [ops.arange(0, self.symbols.from_jax(given["length"]))]

        def turn(*values: Abstract) -> list[Abstract]:
            return self.evaluate(jaxpr, [*shared, *values[: len(values) - len(turns)]])

        rows = _numbered("row", sequences or turns)
        return control.scan(_numbered("state", states), rows, turn, reverse=given["reverse"])

    def _cond(self, operands: list[Abstract], branches: Sequence[ClosedJaxpr], **given: Any) -> Any:
        if given.get("branches_platforms"):
            blocker = "the primitive cond is not supported as a choice of platform"
            raise Blocked(f"{self.subject} cannot be ported", [blocker])
        index, *arguments = operands

        def from_branch(first: int) -> list[Abstract]:
            if first == len(branches) - 1:
                return self.evaluate(branches[first], arguments)
            return control.branch(
                ops.greater(index, first),
                control.side(lambda: from_branch(first + 1)),
                control.side(lambda: self.evaluate(branches[first], arguments)),
            )

        return from_branch(0)

    def _while(
        self,
        operands: list[Abstract],
        cond_jaxpr: ClosedJaxpr,
        cond_nconsts: int,
        body_jaxpr: ClosedJaxpr,
        body_nconsts: int,
    ) -> list[Abstract]:
        shared = cond_nconsts + body_nconsts

        def goes_on(states: Sequence[Abstract]) -> Abstract:
            (test,) = self.evaluate(cond_jaxpr, [*operands[:cond_nconsts], *states])
            if test.ndim:
                blocker = "the primitive while is not supported under vmap"
                raise Blocked(f"{self.subject} cannot be ported", [blocker])
            return test

        def turn(_: Any, states: list[Abstract]) -> tuple[Abstract, list[Abstract]]:
            following = self.evaluate(body_jaxpr, [*operands[cond_nconsts:shared], *states])
            return goes_on(following), following

        starts = operands[shared:]
        return control.loop(None, goes_on(starts), _numbered("state", starts), turn)


def _is_as_written(body: Jaxpr) -> bool:
    """The derivatives of a function of `jax.nn` go by its name too."""

    def steps(jaxpr: Jaxpr) -> list[str]:
        needed, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
        return [name for name in _primitives(needed) if name not in CALLS]

    try:
        function = getattr(jax.nn, body.debug_info.func_name)
        written = jax.make_jaxpr(function)(*(each.aval for each in body.invars)).jaxpr
    except (TypeError, ValueError):
        return False
    return len(body.outvars) == 1 and steps(body) == steps(written)


def _numbered(noun: str, values: Sequence[Abstract]) -> dict[str, Abstract]:
    return {f"{noun}_{n}" if n > 1 else noun: x for n, x in enumerate(values, 1)}


def _primitives(jaxpr: Jaxpr) -> Iterator[str]:
    """What has no result, such as a call of `jax.debug.print`, is left out of a port."""
    for equation in (each for each in jaxpr.eqns if each.outvars):
        yield equation.primitive.name
        for inner in jaxprs_in_params(equation.params):
            yield from _primitives(inner)
