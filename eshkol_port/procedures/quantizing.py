"""Quantising a loaded model: the module `eshkol/quantize`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import eshkol_port
from eshkol_lang import ops, places
from eshkol_lang.data import List, MutableString, Record, Tensor
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import OpProcedure, Primitive
from eshkol_lang.evaluator.scope import Module, Widened
from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.ops import quantization
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import trees
from eshkol_port.model.model import Model
from eshkol_port.procedures.crossing import plain, print_note
from eshkol_port.procedures.models import as_procedure, model_of
from eshkol_port.quantizing.notes import without_warnings

_OF_A_MODEL = """
Given a loaded model, it is that model with its weights in 8 bits, and takes other options:
`:dtype int8`, `:calibration-data`, `:method`, `:per-channel` and `:exclude`. The data is a record
of tensors, a tensor, a list of such batches, or a path, which needs access to files."""


class _Quantize(OpProcedure):
    """The op on a tensor, and post-training quantisation on a model."""

    def __init__(self, module: Module) -> None:
        super().__init__(quantization.quantize)
        self.doc += f"\n{_OF_A_MODEL}"
        self._may_read = "files" in module.interpreter.allow

    def _call(self, *arguments: Any) -> Any:
        is_model = arguments and isinstance(arguments[0], Procedure | Record)
        if is_model:
            return Primitive(self.name, self._of_model).function(*arguments)
        return super()._call(*arguments)

    def _of_model(
        self,
        model: Any,
        *,
        dtype: Any = dtypes.I8,
        calibration_data: Any = False,
        method: Any = "minmax",
        per_channel: bool = True,
        exclude: Any = (),
    ) -> Procedure:
        places.before_effect("quantize")
        if isinstance(calibration_data, str | MutableString) and not self._may_read:
            message = "quantize needs access to files to read its calibration data"
            hint = "pass tensors; or if you trust this model, pass --allow files"
            raise EshkolError("not-allowed", message, hint=hint)
        if (ported := model_of(model)) is None:
            message = f"quantize needs a tensor, or a model that was loaded, got {mention(model)}"
            raise EshkolError("wrong-type", message, hint="get a model from load-model")
        with without_warnings():
            quantized = eshkol_port.quantize(
                ported,
                _data(calibration_data, ported),
                dtype=plain(dtype),
                method=plain(method),
                per_channel=per_channel,
                exclude=plain(exclude),
            )
        for text in quantized.notes:
            print_note(text)
        return as_procedure(quantized)


def _data(data: Any, model: Model) -> Any:
    if data is False:
        return None
    if isinstance(data, str | MutableString):
        return str(data)
    return (_batch(each, model) for each in (data if isinstance(data, List) else [data]))


def _batch(data: Any, model: Model) -> Mapping[str, Any]:
    names = model.input_names
    if isinstance(data, Record):
        return dict(_arrays(data, model))
    if isinstance(data, Tensor) and len(names) == 1:
        return {names[0]: data.array}
    message = f"the calibration data must be a record of {listing(names)}, got {mention(data)}"
    raise EshkolError("wrong-type", message)


def _arrays(data: Record, model: Model) -> Iterator[tuple[str, Any]]:
    """A field has an input's name in the source or outside. `batches` adds an `index`."""
    for field, value in trees.named_leaves(data, ""):
        name = field if field in model.input_names else model._provenance.inputs.get(field, field)
        if name == "index" and name not in model.input_names:
            continue
        if not isinstance(value, Tensor):
            message = f"{field} in the calibration data must be a tensor, got {mention(value)}"
            raise EshkolError("wrong-type", message)
        is_unnamed = name == "data" and len(model.input_names) == 1
        yield model.input_names[0] if is_unnamed else name, value.array


module = BuiltinModule(
    ops=[ops.fake_quantize],
    values={"quantize": Widened(_Quantize, quantization.quantize), "int8": dtypes.I8},
)
