"""Running a quantised model in step with its reference.

Where a model rounds values to codes, a difference in the last digit can move a code, and the next
layers spread that. So each op that rounds is given the reference's own input, and may take the
reference's side of a tie. It gets either only if the model's own value agrees within the usual
limit. A wrong value therefore stays, and reaches the outputs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import ops
from eshkol_lang.ops import quantization
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.abstract import concrete
from eshkol_lang.tensors.op import Call, execute, handling
from eshkol_port.model.model import Model
from eshkol_port.verification import values
from eshkol_port.verification.pool import Pool
from eshkol_port.verification.runs import Runs, parted

_SENSITIVE = {*quantization.ROUNDING, quantization.round_to, ops.fake_quantize}
_REQUANTIZING = quantization.quantized_matmul, quantization.quantized_conv


def rounds(model: Model) -> bool:
    return bool(model._graph and model._graph.ops() & _SENSITIVE)


class Guide:
    """`limit` is the greatest error at which one of the reference's values is adopted."""

    def __init__(self, intermediates: Mapping[str, Any], limit: float) -> None:
        self._pool = Pool(intermediates)
        self._limit = limit

    @contextmanager
    def guiding(self) -> Iterator[None]:
        with handling(self._call):
            yield

    def outputs(self, model: Model, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        given = parted(Runs(model, inputs).given)
        with self.guiding():
            results = model._program.evaluate(*given)
        return {
            name: np.asarray(y) if isinstance(y, jax.Array) else y for name, y in results.items()
        }

    def _call(self, call: Call) -> Any:
        if call.op not in _SENSITIVE or any(concrete(x) is None for _, x in call.tensors()):
            return execute(call)
        x = call.arguments.get("x")
        if x is not None and dtypes.is_float(x.dtype) and (theirs := self._theirs(x)) is not None:
            call = Call(call.op, call.arguments | {"x": theirs})
        result = execute(call)
        is_static = call.op in (quantization.quantize, *_REQUANTIZING)
        return self._with_their_ties(call, result) if is_static else result

    def _theirs(self, x: Any) -> Any:
        """Return the reference's value that `x` agrees with in every element."""
        ours = np.asarray(x)
        floats = [n for n in self._alike(ours) if dtypes.is_float(self._pool.arrays[n].dtype)]
        if not (match := self._pool.nearest(ours, floats)):
            return None
        theirs = self._pool.arrays[match.position].reshape(ours.shape)
        error = values.errors(ours.astype(float), theirs.astype(float)).max()
        return jnp.asarray(theirs, ours.dtype) if error <= self._limit else None

    def _alike(self, ours: np.ndarray) -> list[int]:
        return list(self._pool.following(-1, ours.size))

    def _with_their_ties(self, call: Call, result: Any) -> Any:
        """A fused operator shows only its codes. Each must be one that rounding can give."""
        ours = np.asarray(result)
        codes = [n for n in self._alike(ours) if self._pool.arrays[n].dtype == ours.dtype]
        if not (match := self._pool.nearest(ours, codes)) or not match.error:
            return result
        theirs = self._pool.arrays[match.position].reshape(ours.shape)
        ends = np.stack([np.asarray(execute(each)).astype(float) for each in self._nudged(call)])
        if not (
            (ends.min(0) <= theirs.astype(float)) & (theirs.astype(float) <= ends.max(0))
        ).all():
            return result
        return jnp.asarray(theirs)

    def _nudged(self, call: Call) -> Iterator[Call]:
        """Yield the call with the values that it rounds moved by the limit, each way."""
        for limit in (-self._limit, self._limit):
            if call.op in _REQUANTIZING:
                yield Call(call.op, call.arguments | {"scale": call["scale"] * (1 + limit)})
            else:
                x = np.asarray(call["x"]).astype(float)
                moved = x + limit * (abs(x) + values.typical_size(x[np.isfinite(x)]))
                yield Call(call.op, call.arguments | {"x": moved.astype(call["x"].dtype)})
