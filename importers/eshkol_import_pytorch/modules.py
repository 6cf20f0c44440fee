"""A module, exported with as many free sizes as its code allows."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from eshkol_import_pytorch.conversion import blaming_pytorch, convert, inputs_of
from eshkol_import_pytorch.programs import LEAST, free_sizes, limits_of
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors import dtypes
from eshkol_port.model.port import Port
from eshkol_port.porting.free_axes import (
    Axis,
    Samples,
    Traced,
    name_for,
    port_freely,
    resized,
    without,
)
from eshkol_references.calling import call, goes_by_name, named
from eshkol_references.pytorch import as_tensor, evaluating
from eshkol_references.samples import named_samples

_PYTORCH = Path(torch.__file__).parent
_TRACING_HINT = "it must run on the samples, branch on no tensor, and return no cache object"
_NEEDED = "the module needs that size"


def port_module(module: Any, inputs: Any) -> Port:
    samples = named_samples(inputs, f"the module {type(module).__name__}", module.forward)
    if {x.dtype for x in module.parameters() if x.is_floating_point()} == {torch.float32}:
        # NumPy makes float64 unasked, and tracing would not object to the mixture.
        samples |= {n: x.astype(dtypes.F32) for n, x in samples.items() if x.dtype == dtypes.F64}
    port = port_freely(module, samples, partial(_trace, module, samples))
    if lost := _custom_gradients(module, samples):
        note = f"the port differentiates {listing(lost)} as it computes, without its own backward"
        return replace(port, notes=(*port.notes, note))
    return port


def _custom_gradients(module: Any, samples: Samples) -> list[str]:
    """Return the `autograd.Function`s on the way to an output. An export keeps only `forward`."""
    tensors = _tensors(module, samples)
    with evaluating(module), torch.enable_grad():
        given = {n: x.requires_grad_(x.is_floating_point()).clone() for n, x in tensors.items()}
        outputs = named(call(module, module.forward, given))
    waiting, seen = [y.grad_fn for y in outputs.values()], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    custom = (x for x in seen if isinstance(x, torch.autograd.function.BackwardCFunction))
    return sorted({type(node).__name__.removesuffix("Backward") for node in custom})


def _tensors(module: Any, samples: Samples) -> dict[str, Any]:
    device = next((x.device for x in module.parameters()), "cpu")
    return {name: as_tensor(x).to(device) for name, x in samples.items()}


def _trace(module: Any, samples: Samples, groups: list[list[Axis]]) -> Traced:
    wanted = [axis for group in groups for axis in group]
    # PyTorch fixes an axis whose sample has the size 1.
    ones = [axis for axis in wanted if samples[axis.input].shape[axis.position] < LEAST]
    grown = resized(samples, dict.fromkeys(ones, LEAST))
    try:
        program = _export(module, grown, wanted)
    except EshkolError as error:
        if not groups:
            raise
        fewer = groups[:1] if groups[1:] else []
        return _trace(module, samples, fewer).because(dict.fromkeys(wanted, error.message))
    by_name = dict(zip(inputs_of(program), samples, strict=True))
    formulas = {Axis(by_name[name], n): x for (name, n), x in free_sizes(program).items()}
    reasons = dict.fromkeys(set(ones) - formulas.keys(), _NEEDED)
    reasons |= _tested_by_its_code(module, grown, program, formulas)
    if reasons:
        return _trace(module, samples, without(groups, reasons)).because(reasons)
    free: dict[Axis, str] = {}
    for axes in filter(None, ([x for x in group if x in formulas] for group in groups)):
        free |= dict.fromkeys(axes, name_for(axes[0], samples[axes[0].input].ndim, free.values()))
    largest = {free[x]: most for x in free if (most := limits_of(formulas[x], program)[1])}
    shapes = {name: x.shape for name, x in samples.items()}
    port = convert(program, type(module).__name__, shapes, free, largest)
    return Traced(port, free, dict.fromkeys(wanted, _NEEDED))


def _export(module: Any, samples: Samples, free: Collection[Axis]) -> Any:
    tensors, shapes = _tensors(module, samples), torch.export.ShapesCollection()
    for name, x in tensors.items():
        shapes[x] = {n: torch.export.Dim.AUTO for n in range(x.ndim) if Axis(name, n) in free}
    by_name = goes_by_name(module.forward, tensors)
    arguments = ((), tensors) if by_name else (tuple(tensors.values()), {})
    subject = f"torch.export cannot trace {type(module).__name__}"
    with (
        blaming_pytorch(subject, "import", _TRACING_HINT),
        evaluating(module),
        _recurrences_as_loops(),
    ):
        return torch.export.export(module, *arguments, dynamic_shapes=shapes, strict=False)


@contextmanager
def _recurrences_as_loops() -> Iterator[None]:
    """PyTorch unrolls an LSTM or a GRU to learn its shapes, which fixes the sequence's length.

    What prevents that is not public. Without it, the length is fixed, and a note says so.
    """
    with ExitStack() as stack:
        with suppress(ImportError, AttributeError):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
        yield


def _tested_by_its_code(
    module: Any, samples: Samples, program: Any, formulas: dict[Axis, Any]
) -> dict[Axis, str]:
    """Return the axes that the module's own code branches on. The program has one branch only."""
    if not formulas:
        return {}
    sizes = next(iter(inputs_of(program).values())).fake_mode.shape_env
    reasons: dict[Axis, str] = {}
    for guard in sizes.guards:
        test, frame = sizes.replace(guard.expr), guard.sloc.framework_loc
        axes = [x for x, formula in formulas.items() if formula.free_symbols & test.free_symbols]
        file = Path(getattr(frame, "filename", _PYTORCH))
        if not axes or file.is_relative_to(_PYTORCH):
            continue
        beyond = (resized(samples, dict.fromkeys(axes, n)) for n in _just_beyond(test, program))
        if {_runs(module, each) for each in beyond} != {False}:  # Else it is an assertion.
            reasons |= dict.fromkeys(axes, f"line {frame.lineno} of {file.name} tests it")
    return reasons


def _just_beyond(test: Any, program: Any) -> list[int]:
    """Return the nearest sizes that fail `test`, if it is a limit on one size."""
    symbol, *others = test.free_symbols
    if others or getattr(test, "rel_op", None) not in ("<", "<=", ">", ">="):
        return []
    least, most = limits_of(symbol, program)
    return [n for n in (least - 1, most and most + 1) if n and not test.subs(symbol, n)]


def _runs(module: Any, samples: Samples) -> bool:
    try:
        _export(module, samples, ())
    except EshkolError:
        return False
    return True
