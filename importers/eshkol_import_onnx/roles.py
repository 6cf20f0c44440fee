"""Which stored floats are weights. ONNX does not say, so this goes by how each one is used."""

from __future__ import annotations

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from eshkol_lang.tensors import dtypes
from eshkol_port.porting.weights import is_anonymous

Slot = tuple[str, int]


def _slots(**positions: tuple[int, ...]) -> set[Slot]:
    return {(op_type, position) for op_type, each in positions.items() for position in each}


_NORMS = ("LayerNormalization", "BatchNormalization", "InstanceNormalization", "GroupNormalization")
_STATISTICS = _slots(BatchNormalization=(3, 4))
_SETTINGS = _slots(
    Pow=(1,),
    Clip=(1, 2),
    Pad=(2,),
    Resize=(1, 2),
    Upsample=(1,),
    Dropout=(1,),
    Range=(0, 1, 2),
    CastLike=(1,),
    Shape=(0,),
    **dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), (0, 1)),
)
_LAYERS = _slots(
    MatMul=(0, 1),
    Gemm=(0, 1, 2),
    Conv=(1, 2),
    ConvTranspose=(1, 2),
    Gather=(0,),
    PRelu=(1,),
    RMSNormalization=(1,),
    **dict.fromkeys(_NORMS, (1, 2)),
)
_PASSING = _slots(
    **dict.fromkeys(("Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze"), (0,))
)
_BUFFER_NAME = re.compile(r"(^|[._/])(inv_freq|(cos|sin)_cached|mask|masked_bias|eps|epsilon)$")
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)\b")
_PARAMETER_NAME = re.compile(r"\w\.[a-z]|weight|bias|gamma|beta|logit_scale|temperature", re.I)
_MASKING = 1e4


def role_of(value: ir.Value, array: np.ndarray, *, is_initializer: bool) -> str:
    """Return "trained", "statistic" or "constant"."""
    name, uses = value.name or "", set(_uses(value))
    if not dtypes.is_float(array.dtype) or array.size == 0:
        return "constant"
    if uses & _STATISTICS or _STATISTIC_NAME.search(name):
        return "statistic"
    if (uses and uses <= _SETTINGS) or _BUFFER_NAME.search(name) or _is_mask(array):
        return "constant"
    has_own_name = is_initializer and not is_anonymous(name)
    if array.size == 1 and not uses & _LAYERS:
        is_parameter = has_own_name and _PARAMETER_NAME.search(name)
        return "trained" if is_parameter or _is_bias(value, array) else "constant"
    if has_own_name or _is_bias(value, array):
        return "trained"
    # What an exporter folded is a weight unless it is too regular to have been learned.
    if is_initializer and (uses & _LAYERS - _slots(InstanceNormalization=(1, 2))):
        return "trained"
    return (
        "trained" if (is_initializer or uses & _LAYERS) and not _is_regular(array) else "constant"
    )


def _uses(value: ir.Value) -> Iterator[Slot]:
    waiting = [value]
    while waiting:
        for node, position in waiting.pop().uses():
            if (node.op_type, position) in _PASSING:
                waiting.append(node.outputs[0])
            else:
                yield node.op_type, position


def _is_bias(value: ir.Value, array: np.ndarray) -> bool:
    """Return whether `value` is a vector that is added to the product with a stored matrix."""
    added = (node.inputs[1 - position] for node, position in value.uses() if node.op_type == "Add")
    products = (each.producer() for each in added if each)
    matrices = (node.inputs[1] for node in products if node and node.op_type == "MatMul")
    return array.ndim == 1 and any(matrix and _is_stored(matrix) for matrix in matrices)


def _is_stored(value: ir.Value) -> bool:
    producer = value.producer()
    return value.is_initializer() or (producer is not None and producer.op_type == "Constant")


def _is_mask(array: np.ndarray) -> bool:
    lowest = float(array.min())
    return not np.isfinite(lowest) or (lowest <= -_MASKING and _is_regular(array))


def _is_regular(array: np.ndarray) -> bool:
    """Return whether the array holds nothing but zeros and one other value."""
    others = array[array != 0]
    return bool((others == others[:1]).all())
