"""An exported program, whose free sizes are those that it was exported with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from eshkol_import_pytorch.conversion import convert, inputs_of
from eshkol_lang.errors import listing
from eshkol_port.model.port import Port
from eshkol_port.porting.free_axes import Axis, name_for

# PyTorch reasons as if a free size were never 0 or 1, and gives this as its least.
LEAST = 2


def port_program(program: Any, title: str, *, has_samples: bool) -> Port:
    inputs, formulas = inputs_of(program), free_sizes(program)
    names: dict[Any, str] = {}
    for axis, formula in formulas.items():
        names.setdefault(formula, name_for(axis, inputs[axis.input].ndim, names.values()))
    free = {axis: names[formula] for axis, formula in formulas.items()}
    limits = {name: limits_of(formula, program) for formula, name in names.items()}
    largest = {name: most for name, (_, most) in limits.items() if most}
    shapes = {name: tuple(map(_as_known, x.shape)) for name, x in inputs.items()}
    port = convert(program, title, shapes, free, largest)
    notes = ["a program has its own sizes, so the samples were not used"] * has_samples
    if fixed := [name for name, shape in shapes.items() if shape and Axis(name, 0) not in free]:
        notes.append(
            f"axis 0 of {listing(fixed)} is fixed, as in the program;"
            " to free it, give torch.export.export dynamic_shapes"
        )
    if conditions := [*_conditions(limits)]:
        notes.append(
            f"the program is only for {listing(conditions)}, which the port does not check"
        )
    return replace(port, notes=(*port.notes, *notes))


def free_sizes(program: Any) -> dict[Axis, Any]:
    """Return SymPy's formula for each axis of an input that is not fixed."""
    return {
        Axis(name, position): size.node.expr
        for name, x in inputs_of(program).items()
        for position, size in enumerate(x.shape)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols
    }


def limits_of(formula: Any, program: Any) -> tuple[int, int | None]:
    if (bounds := program.range_constraints.get(formula)) is None:
        return 0, None
    return int(bounds.lower), int(bounds.upper) if bounds.upper.is_Integer else None


def _as_known(size: Any) -> int:
    """Asking a free size for its number would fix it in the user's program."""
    formula = size.node.expr if isinstance(size, torch.SymInt) else size
    return -1 if getattr(formula, "free_symbols", None) else int(formula)


def _conditions(limits: dict[str, tuple[int, int | None]]) -> Iterator[str]:
    for name, (least, most) in limits.items():
        yield from [f"{name} ≥ {least}"] * (least > LEAST) + [f"{name} ≤ {most}"] * bool(most)
