"""Which stored floats are weights. ONNX does not say, so this goes by names, uses and values."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eshkol_import_onnx.regularities import is_mask, is_positional, is_regular
from eshkol_lang.tensors import dtypes
from eshkol_onnx_ops.schemas import full_name
from eshkol_onnx_ops.table import FIXED_INPUTS, WEIGHT_INPUTS

Slot = tuple[str, int]


@dataclass(frozen=True)
class Role:
    """`name` is "trained", "statistic" or "constant". A setting may be written into the source."""

    name: str
    is_guess: bool = False
    is_setting: bool = False


_TRAINED, _PROBABLY_TRAINED = Role("trained"), Role("trained", is_guess=True)
_BUFFER, _PROBABLY_BUFFER = Role("constant"), Role("constant", is_guess=True)
_STATISTIC = Role("statistic")
SETTING = Role("constant", is_setting=True)


def _slots(**positions: tuple[int, ...]) -> set[Slot]:
    return {(op_type, position) for op_type, each in positions.items() for position in each}


_NORMS = ("LayerNormalization", "BatchNormalization", "InstanceNormalization", "GroupNormalization")
_STATISTICS = _slots(BatchNormalization=(3, 4))
_MUST_BE_FIXED = FIXED_INPUTS | _slots(Resize=(1, 2), Upsample=(1,), Dropout=(1,), Range=(0, 1, 2))
_SETTINGS = _slots(
    Pow=(1,),
    Clip=(1, 2),
    Pad=(2,),
    CastLike=(1,),
    Shape=(0,),
    **dict.fromkeys(("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"), (0, 1)),
)
_LAYERS = WEIGHT_INPUTS | _slots(
    MatMul=(1,),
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

_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Concat", "Gather", *(name for name, _ in _PASSING)}
_MOST_AXES = 8

_SETTING_NAME = re.compile(r"(^|[._/])(mask|masked_bias|eps|epsilon)$")
_BUFFER_NAME = re.compile(r"(^|[._/])(inv_freq|(cos|sin)_cached|mean|std)$")
_STATISTIC_NAME = re.compile(r"(running|moving)_(mean|var|variance)\b")
_LAYER_NAME = re.compile(r"weight|bias|gamma|beta", re.I)
_SCALAR_NAME = re.compile(r"\w\.[a-z]|temperature|(^|[_/])(scale|alpha|gain|slope|tau)\b", re.I)

_DYNAMO_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_DYNAMO_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"


def role_of(
    value: ir.Value, name: str, array: np.ndarray, model: ir.Model, *, is_initializer: bool
) -> Role:
    """`name` is the value's, or empty if that was made up."""
    uses = set(_uses(value))
    declared = value.metadata_props.get(_DYNAMO_KIND)
    if declared == "BUFFER" and dtypes.is_integer(array.dtype) and _is_a_table(array):
        return SETTING if uses & _MUST_BE_FIXED else _BUFFER
    if not dtypes.is_float(array.dtype) or array.size == 0 or uses & _MUST_BE_FIXED:
        return SETTING
    if array.size <= _MOST_AXES and _only_makes_settings(value):
        return SETTING
    if uses & _STATISTICS or _STATISTIC_NAME.search(name):
        return _STATISTIC
    if declared == "PARAMETER":
        return _TRAINED
    if _SETTING_NAME.search(name) or is_mask(array):
        return SETTING
    if declared:
        return _BUFFER if declared == "BUFFER" else SETTING
    is_state = is_initializer and _is_named_state(name, array, model)
    if uses and uses <= _SETTINGS:
        return _PROBABLY_BUFFER if is_state and _names_only_state(model) else SETTING
    is_formula = is_positional(array) or _standardises_input(value)
    if is_formula or _BUFFER_NAME.search(name):
        return _PROBABLY_BUFFER if is_state or (is_initializer and array.size > 1) else SETTING
    if is_state:
        return _TRAINED if uses & _LAYERS or _LAYER_NAME.search(name) else _PROBABLY_TRAINED
    return _role_without_a_name(value, array, uses, is_initializer=is_initializer)


def _is_a_table(integers: np.ndarray) -> bool:
    """Unlike a count of positions, a permutation or the like differs from model to model."""
    return len(set(np.diff(integers.ravel()).tolist()) - {0, 1}) > 0


def _role_without_a_name(
    value: ir.Value, array: np.ndarray, uses: set[Slot], *, is_initializer: bool
) -> Role:
    """What an exporter folded is a weight unless it is too regular to have been learned."""
    if _is_bias(value, array):
        return _TRAINED
    if not is_initializer:
        is_operand = uses & (_LAYERS | _slots(MatMul=(0,)))
        return _PROBABLY_TRAINED if is_operand and not is_regular(array) else SETTING
    # PyTorch spells group norm as an instance norm by ones and zeros, and then a scale and a shift.
    if uses & _LAYERS - _slots(InstanceNormalization=(1, 2)):
        return _TRAINED
    if array.size > 1 and _scales_a_norm(value):
        return _TRAINED
    if not is_regular(array):
        return _PROBABLY_TRAINED
    return SETTING if array.size == 1 or uses & _LAYERS else _PROBABLY_BUFFER


def _names_only_state(model: ir.Model) -> bool:
    """Return whether the exporter gives names to parameters and buffers, and to nothing else."""
    is_dynamo = _DYNAMO_SIGNATURE in model.graph.metadata_props
    return model.producer_name in ("pytorch", "eshkol-port") and not is_dynamo


def _is_named_state(name: str, array: np.ndarray, model: ir.Model) -> bool:
    """Return whether an initializer's name is that of a parameter or a buffer of the original."""
    if not name:
        return False
    if _names_only_state(model) or _LAYER_NAME.search(name) or _SCALAR_NAME.search(name):
        return True
    # The dynamo exporter names what it folds after the op that made it.
    return array.size > 1 and _DYNAMO_SIGNATURE not in model.graph.metadata_props


def _uses(value: ir.Value) -> Iterator[Slot]:
    waiting = [value]
    while waiting:
        for node, position in waiting.pop().uses():
            if (node.op_type, position) in _PASSING:
                waiting.append(node.outputs[0])
            else:
                yield full_name(node.domain, node.op_type), position


def _only_makes_settings(value: ir.Value, steps: int = 6) -> bool:
    """Return whether arithmetic on `value` leads nowhere but to inputs that must be fixed."""
    return (
        all(
            (full_name(node.domain, node.op_type), position) in _MUST_BE_FIXED
            or (
                steps
                and node.op_type in _ARITHMETIC
                and _only_makes_settings(node.outputs[0], steps - 1)
            )
            for node, position in value.uses()
        )
        and bool(value.uses())
        and not value.is_graph_output()
    )


def _is_bias(value: ir.Value, array: np.ndarray) -> bool:
    """Return whether `value` is a vector that is added to the product with a stored matrix."""
    added = (node.inputs[1 - position] for node, position in value.uses() if node.op_type == "Add")
    products = (each.producer() for each in added if each)
    matrices = (node.inputs[1] for node in products if node and node.op_type == "MatMul")
    return array.ndim == 1 and any(matrix and _is_stored(matrix) for matrix in matrices)


def _is_stored(value: ir.Value) -> bool:
    producer = value.producer()
    return value.is_initializer() or (producer is not None and producer.op_type == "Constant")


def _scales_a_norm(value: ir.Value) -> bool:
    """Return whether `value` multiplies the result of a norm, or is added to such a product."""

    def made_by(operand: ir.Value | None, op_types: tuple[str, ...]) -> ir.Node | None:
        node = operand.producer() if operand else None
        if node and (node.op_type, 0) in _PASSING:
            return made_by(node.inputs[0], op_types)
        return node if node and node.op_type in op_types else None

    products = (
        node if node.op_type == "Mul" else made_by(node.inputs[1 - position], ("Mul",))
        for node, position in value.uses()
        if node.op_type in ("Mul", "Add")
    )
    return any(made_by(factor, _NORMS) for node in products if node for factor in node.inputs)


def _standardises_input(value: ir.Value) -> bool:
    """Return whether `value` is the mean or the deviation in `(input - mean) / deviation`."""

    def centres(node: ir.Node | None) -> bool:
        x = node.inputs[0] if node and node.op_type == "Sub" else None
        return x is not None and x.is_graph_input()

    def divides(node: ir.Node) -> bool:
        x = node.inputs[0] if node.op_type == "Div" else None
        return x is not None and centres(x.producer())

    return any(
        divides(node) or (centres(node) and any(map(divides, node.outputs[0].consumers())))
        for node, position in value.uses()
        if position == 1
    )
