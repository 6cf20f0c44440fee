"""Eshkol code as a function of arrays, for JAX to differentiate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from eshkol_lang import places
from eshkol_lang.data import Scalar, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.procedures import as_number, is_number
from eshkol_lang.library.elements import dtype_of
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import MOVE_THEM, as_array, current_handler, execute, is_about_devices
from eshkol_lang.tensors.parameters import operand
from eshkol_lang.transforms import modes, tape, trees
from eshkol_lang.transforms.recording import Run, Transformation, by_types, lowered
from eshkol_lang.transforms.regions import as_one_op


def is_real(leaf: Any) -> bool:
    """Return whether `leaf` is a real number or a tensor of floats."""
    if isinstance(leaf, Tensor):
        return dtypes.is_float(dtype_of(leaf))
    return is_number(leaf) and type(leaf) is not complex


def array_of(leaf: Any, dtype: dtypes.DType | None = None) -> Any:
    """Return a tensor's array, or a number's in float64, unless `dtype` names another."""
    if isinstance(leaf, Tensor) and dtype is None:
        return leaf.array
    return as_array(operand(leaf), dtype or dtypes.in_effect(dtypes.F64))


def like(leaf: Any, array: Any) -> Any:
    """Return `array` as a tensor if `leaf` is one, and else as a number."""
    return Tensor(array) if isinstance(leaf, Tensor) else as_number(array)


def differentiate(
    how: Transformation, mode: modes.Mode, run: Run, inputs: Sequence[Any], *extras: Any
) -> Any:
    """Return the arrays that `how` makes of `run` at `inputs`."""
    if places.is_tracing(tape.PURPOSE):  # A tape's numbers cannot hold those of a later trace.
        raise places.stop("JAX is needed in")
    with modes.differentiating(mode):
        if checker := places.inspector.get():
            with checker.differentiating():
                return by_types(how, run, inputs, extras)
        if current_handler() is not execute:
            return lowered(how, run, inputs, extras)
        return as_one_op("a derivative", lambda: _by_jax(how, run, inputs, extras))


def _by_jax(how: Transformation, run: Run, inputs: Sequence[Any], extras: Sequence[Any]) -> Any:
    watched = Watched(run)
    given = jax.tree.map(jnp.asarray, (list(inputs), *extras))
    try:
        result, (failure, primals) = how(watched, *given)
    except ValueError as error:
        if not is_about_devices(error):
            raise
        message = "the parts of this gradient lie on different devices"
        raise EshkolError("device", message, hint=MOVE_THEM) from None
    watched.finish(failure, primals)
    return result


class Watched:
    """A function may store a traced value outside itself, as when it logs its loss.

    Such a value must not outlive the trace, so it becomes a result, and is then put in its place.
    An error or an escape can carry such values too, so that `departure` waits until they are.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.journal: places.Journal = {}
        self.start = 0
        self.stored: list[Any] = []
        self.departure: Exception | None = None

    def __call__(self, arrays: list[Any]) -> tuple[list[Any], Any]:
        with places.tracing(None, journal=self.journal) as trace:
            self.start = trace.start
            outputs, failure = failures.collect(lambda: self._outputs(arrays))
        carried = list(vars(self.departure).values()) if self.departure else []
        self.stored = list(self._traced_values(carried))
        return [*map(jnp.asarray, outputs)], (failure, [each.array for each in self.stored])

    def _outputs(self, arrays: list[Any]) -> list[Any]:
        try:
            return self.run(arrays)
        except (EshkolError, machine.Escape) as departure:
            if isinstance(departure, places.TraceStopped) and places.is_tracing():
                raise
            self.departure = departure
            return [0.0]

    def _traced_values(self, carried: list[Any]) -> Iterator[Any]:
        waiting, seen = list[Any]([*self.journal, *carried]), set()
        while waiting:
            value = waiting.pop()
            is_place = isinstance(value, places.Place)
            if id(value) in seen or (
                is_place and value.born < self.start and value not in self.journal
            ):
                continue
            seen.add(id(value))
            if type(value) in (Tensor, Scalar):
                yield from [] if is_constant(value.array) else [value]
            else:
                waiting += _parts(value)

    def finish(self, failure: failures.Failure | None, primals: Sequence[Any]) -> None:
        for value, array in zip(self.stored, primals, strict=True):
            value.array = array
        for place in self.journal:
            place.restore(
                [as_number(x.array) if type(x) is Scalar else x for x in place.contents()]
            )
        failures.report(failure)
        if self.departure:
            raise self.departure


def _parts(value: Any) -> Sequence[Any]:
    if isinstance(value, places.Place):
        return value.contents()
    if isinstance(value, tuple):  # An error's irritants.
        return value
    return node[1] if (node := trees.branch(value)) else ()
