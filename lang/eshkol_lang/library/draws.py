"""The effect `Random`: draws that a handler can take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from eshkol_lang import ops, places
from eshkol_lang.data import NIL, Record, Scalar, Tensor, make_list
from eshkol_lang.effects import stack
from eshkol_lang.effects.definitions import Effect, Handler, Operation
from eshkol_lang.effects.performing import Clause, Resumes
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Control, Library, Primitive, Transformed
from eshkol_lang.graph.recorder import is_recording
from eshkol_lang.library import random
from eshkol_lang.library.random import GENERATES, RANDOM, next_key
from eshkol_lang.ops import sampling
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, tagged
from eshkol_lang.tensors.abstract import is_constant
from eshkol_lang.tensors.op import Op
from eshkol_lang.tensors.parameters import read_dtype
from eshkol_lang.tensors.tagged import Tagged
from eshkol_lang.transforms import modes, trees

library = Library()

DISTRIBUTION = "Distribution"

_Draw = Callable[..., Tensor]


def _unhandled(keyed: Op, recorded: Op) -> _Draw:
    def draw(shape: Any, dtype: Any, key: Any = False) -> Tensor:
        if not key and is_recording() and not places.is_checking():
            return Tensor(recorded(shape, dtype=dtype))
        return Tensor(keyed(key or next_key(), shape, dtype))

    return draw


def _sampled(name: str, draw: _Draw, mean: _Draw, shape: Any, parameter: Any) -> Tensor:
    """Make a draw as a `sample`, if there is a handler to take it."""
    if not stack.nearest(SAMPLE):
        return draw(shape, parameter)
    fields = {
        "name": name,
        "parameters": make_list([parameter]),
        "draw": Primitive(name, draw),
        "mean": Primitive(name, mean),
        "log-probability": False,
        "pathwise": True,
        "support": False,
    }
    listed = make_list(shape) if isinstance(shape, list | tuple) else shape
    return machine.call(SAMPLE, Record(fields, DISTRIBUTION, is_typed=True), listed)


def _standard(name: str, draw: _Draw, mean: float) -> _Draw:
    def filled(shape: Any, dtype: Any) -> Tensor:
        return Tensor(ops.full(shape, np.array(mean, read_dtype(dtype))))

    def standard(shape: Any, dtype: Any, key: Tensor | None) -> Tensor:
        return draw(shape, dtype, key) if key else _sampled(name, draw, filled, shape, dtype)

    return standard


def _draw(k: Frame, distribution: Any, shape: Any) -> Step:
    if not (isinstance(distribution, Record) and distribution.name == DISTRIBUTION):
        message = f"sample needs a distribution, got {mention(distribution)}"
        raise EshkolError("wrong-type", message, hint="make one, as with (normal 0 1)")
    fields = distribution.fields
    parameters = fields["parameters"]
    if not fields["pathwise"]:
        refusal = EshkolError(
            "not-differentiable",
            f"a draw from {fields['name']} has no gradient in the distribution's parameters",
            hint="wrap the loss in (with-handler score-function …), or stop-gradient them",
        )
        parameters = trees.tree_map(lambda x: _as_constant(x, refusal), parameters)
    return machine.apply(fields["draw"], [shape, *parameters], k)


def _as_constant(value: Any, refusal: EshkolError) -> Any:
    """Return `value`, but raise `refusal` if it is differentiated, now or once it is compiled."""
    if not isinstance(value, Tensor | Scalar) or is_constant(array := value.array):
        return value
    if isinstance(array := tagged.resolved(array), Tagged) or array is not value.array:
        raise refusal

    def refuse(*_: Any) -> Any:
        raise refusal

    constant = jax.custom_jvp(lambda x: x)
    constant.defjvp(refuse)
    return type(value)(constant(array)) if isinstance(array, jax.Array) else value


SAMPLE = Operation(
    "sample",
    "Random",
    ["distribution", "shape"],
    Control("sample", _draw),
    fallbacks=(NIL,),
    doc="A draw from `distribution`, whose parameters are broadcast to `shape` if that is given.",
)
OBSERVE = Operation(
    "observe",
    "Random",
    ["distribution", "value"],
    Primitive("observe", lambda distribution, value: value),
    doc="Says that `value` was drawn from `distribution`, and gives it. Inference listens.",
)
ESTIMATING = Operation(
    "estimating",
    "Random",
    ["f"],
    Primitive("estimating", lambda f: f),
    doc="`gradient` performs this, and then differentiates what it gives in place of `f`.",
    is_in_rows=False,
)


def _takers() -> list[stack.Entry]:
    """Return the handlers of `sample`, nearest first, but for those that only seed it."""
    found = (each for each in stack.visible() if SAMPLE in each.handler.clauses)
    return [each for each in found if random.DRAW not in each.handler.clauses]


def estimated(f: Procedure) -> Procedure:
    """Only the handler that would get the draws of `f` has a say in how it is differentiated."""
    entry = stack.nearest(ESTIMATING)
    return machine.call(ESTIMATING, f) if entry and _takers()[:1] in ([], [entry]) else f


_unhandled_uniform = _unhandled(sampling.uniform, sampling.any_uniform)
_unhandled_normal = _unhandled(sampling.normal, sampling.any_normal)
_uniform = _standard("uniform", _unhandled_uniform, 0.5)
_normal = _standard("normal", _unhandled_normal, 0.0)


@library.define("random-uniform", row=RANDOM)
def uniform(shape: Any, *, dtype: Any = dtypes.F32, key: Tensor | None = None) -> Tensor:
    """Draws from 0 up to just before 1."""
    return _uniform(shape, dtype, key)


@library.define("random-normal", row=RANDOM)
def normal(shape: Any, *, dtype: Any = dtypes.F32, key: Tensor | None = None) -> Tensor:
    """Draws from the standard normal distribution."""
    return _normal(shape, dtype, key)


def _draw_mask(shape: Any, rate: Tensor) -> Tensor:
    if is_recording() and not places.is_checking():
        return Tensor(sampling.any_dropout_mask(shape, rate))
    is_kept = ops.greater_equal(_unhandled_uniform(shape, rate.array.dtype), rate)
    share = ops.where(ops.equal(rate, 1), 1, ops.subtract(1, rate))
    return Tensor(ops.divide(ops.cast(is_kept, rate.array.dtype), share))


def _mean_mask(shape: Any, rate: Tensor) -> Tensor:
    return Tensor(ops.full(shape, np.ones((), rate.array.dtype)))


@library.define("dropout-mask", row=RANDOM)
def _dropout_mask(shape: Any, rate: Any) -> Tensor:
    """Zeros with the probability `rate`, and elsewhere what makes the mean 1, in its dtype."""
    rate = rate if isinstance(rate, Tensor) else Tensor(ops.cast(rate, dtypes.F32))
    return _sampled("dropout", _draw_mask, _mean_mask, shape, rate)


def _drawing(k: Frame, resume: Procedure, _: Any, *arguments: Any) -> Step:
    """An outer handler still says what a draw is. Its noise comes from the innermost generator."""
    k = machine.push(k, lambda x, frame: resume.enter([x], frame[PARENT]))
    return SAMPLE.enter(arguments, k) if _takers() else _draw(k, *arguments)


effect = Library(
    {
        "Random": Effect("Random", [SAMPLE, OBSERVE, ESTIMATING]),
        "sample": SAMPLE,
        "observe": OBSERVE,
        "estimating": ESTIMATING,
        "%estimated": Primitive("%estimated", estimated),
        "%uniform": Primitive("%uniform", _unhandled_uniform),
        "%normal": Primitive("%normal", _unhandled_normal),
        "%differentiations": Primitive("%differentiations", modes.depth),
    }
)


def _call_around(k: Frame, f: Procedure, arguments: Any, around: Procedure) -> Step:
    return around.enter([Control(f.name, lambda k: f.enter(arguments, k))], k)


@effect.define("%around")
def _around(around: Procedure, f: Procedure) -> Procedure:
    """Return `f`, with its parameters, called by `around` as a thunk."""
    return Transformed(_call_around, f, around)


@effect.define("seeded")
def _seeded(seed: Any) -> Handler:
    """A handler of `Random` whose noise comes from a generator that a seed or a key starts."""
    key = seed if isinstance(seed, Tensor) else random.library["random-key"].function(seed)
    clause = Clause(_DRAWING, Resumes.IN_TAIL_POSITION)
    return Handler("seeded", GENERATES | {SAMPLE: clause}, Transformed(_fresh, _DRAWING, key))


def _fresh(k: Frame, _: Procedure, __: Any, key: Tensor) -> Step:
    return machine.give(Tensor(key.array), k)


_DRAWING = Control("seeded", _drawing)
