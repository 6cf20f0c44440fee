"""A jaxpr as calls of ops, on abstract tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

from eshkol_lang import ops
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import Abstract, TensorType, literal
from eshkol_lang.tensors.dtypes import DType
from eshkol_lang.transforms.lowering import addressing, windows  # noqa: F401  They fill the table.
from eshkol_lang.transforms.lowering.primitives import LOWERINGS
from eshkol_lang.transforms.lowering.symbols import Symbols

CALLS = {
    "jit",
    "pjit",
    "closed_call",
    "custom_jvp_call",
    "custom_vjp_call",
    "remat2",
    "checkpoint",
}


def _plain(setting: Any) -> Any:
    """`vmap` leaves NumPy's integers among a primitive's parameters."""
    if type(setting) in (tuple, list):
        return tuple(map(_plain, setting))
    return int(setting) if isinstance(setting, np.integer) else setting


def scan_counts(settings: Mapping[str, Any]) -> tuple[int, int]:
    """Return how many operands of a scan are shared by its turns, and how many it carries."""
    if "num_consts" in settings:
        return settings["num_consts"], settings["num_carry"]
    shared, carried, _ = settings["ft_in"].unpack()  # Newer JAX gives them as trees.
    return len(shared), len(carried)


class Lowering:
    """It is for export. An importer, which meets any jaxpr, overrides some of its methods."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols

    def evaluate(
        self, jaxpr: ClosedJaxpr | Jaxpr, operands: Sequence[Abstract], wanted: Sequence[bool] = ()
    ) -> list[Any]:
        """Return the outputs. Those that are not `wanted` are None, and cost nothing."""
        constants = [*map(self.constant, getattr(jaxpr, "consts", ()))]
        body = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*body.constvars, *body.invars], [*constants, *operands], strict=True))
        outputs = [v if not wanted or wanted[i] else None for i, v in enumerate(body.outvars)]
        live = {v for v in outputs if not isinstance(v, Literal)}
        for equation in reversed(body.eqns):
            if not live.isdisjoint(equation.outvars):
                live.update(v for v in equation.invars if not isinstance(v, Literal))

        def read(v: Any) -> Any:
            is_literal = isinstance(v, Literal)
            return self.constant(v.val, v.aval.dtype) if is_literal else values.get(v)

        for equation in body.eqns:
            if any(used := [v in live for v in equation.outvars]):
                results = self.lower(equation, [*map(read, equation.invars)], used)
                values.update(zip(equation.outvars, results, strict=True))
        return [*map(read, outputs)]

    def constant(self, value: Any, dtype: DType | None = None) -> Abstract:
        return literal(np.asarray(value), dtype)

    def lower(self, equation: JaxprEqn, operands: list[Abstract], wanted: list[bool]) -> list[Any]:
        name, settings = equation.primitive.name, equation.params
        if name in CALLS:
            return self.evaluate(settings.get("jaxpr") or settings["call_jaxpr"], operands, wanted)
        if name == "scan" and isinstance(settings["length"], int):
            return self._unrolled(operands, len(equation.outvars), **settings)
        if name not in LOWERINGS:
            message = f"this needs the XLA operation {name}, which cannot be exported"
            raise EshkolError("unsupported", message)
        return self.apply(LOWERINGS[name], equation, operands)

    def apply(
        self, lowering: Callable[..., Any], equation: JaxprEqn, operands: list[Abstract]
    ) -> list[Any]:
        aval: Any = equation.outvars[0].aval
        result = TensorType(aval.dtype, self.symbols.from_jax(aval.shape))
        settings = {
            key: self.symbols.from_jax(_plain(value)) for key, value in equation.params.items()
        }
        made = lowering(*operands, result=result, **settings)
        return made if equation.primitive.multiple_results else [made]

    def _unrolled(
        self, operands: list[Abstract], results: int, jaxpr: ClosedJaxpr, length: int, **layout: Any
    ) -> list[Any]:
        constants, carried = scan_counts(layout)
        shared, state = operands[:constants], operands[constants : constants + carried]
        turns: dict[int, list[Any]] = {}
        for turn in sorted(range(length), reverse=layout["reverse"]):
            rows = [ops.gather(x, turn) for x in operands[constants + carried :]]
            outputs = self.evaluate(jaxpr, [*shared, *state, *rows])
            state, turns[turn] = outputs[:carried], outputs[carried:]
        stacked = (
            ops.stack([turns[t][n] for t in range(length)]) for n in range(results - carried)
        )
        return [*state, *stacked]
