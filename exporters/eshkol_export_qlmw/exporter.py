"""The weights of a model that came from QLMW, stacked again as that format has them."""

from __future__ import annotations

import json
from pathlib import Path

import numpy as np

from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.tensors.abstract import TensorType, type_of
from eshkol_port.plugin import Export
from eshkol_qllm import qlmw

_HINT = "write .safetensors, .eskm or .onnx"


def write(export: Export, path: Path) -> None:
    export.refuse_opset("QLMW")
    sizes, weights = _sizes(export), export.outside_weights()

    def take(name: str, wanted: TensorType) -> np.ndarray:
        array = weights.pop(name, None)
        if array is None or type_of(array) != wanted:
            found = "has none" if array is None else f"has {type_of(array)}"
            message = f"QLMW needs {name} as {wanted}, and the model {found}"
            raise EshkolError("output", message, hint=_HINT)
        return array

    arrays = {
        name: np.stack([take(f"{name}.{n}", TensorType(dtype, shape[1:])) for n in range(shape[0])])
        if shape[1:]
        else take(name, TensorType(dtype, shape))
        for name, (dtype, shape) in sizes.arrays().items()
    }
    if weights:
        raise EshkolError("output", f"QLMW has no place for {listing(weights)}", hint=_HINT)
    path.write_bytes(qlmw.encode(sizes, arrays))


def _sizes(export: Export) -> qlmw.Sizes:
    try:
        numbers = json.loads(export.provenance.metadata[qlmw.METADATA_KEY])
        if all(type(n) is int and 0 <= n < 2**32 for n in numbers.values()) and numbers["layers"]:
            return qlmw.Sizes(**numbers)
    except (KeyError, ValueError, TypeError, AttributeError):
        pass
    message = "QLMW holds only its own stack machine, and this model was not imported from one"
    raise EshkolError("output", message, hint=_HINT)
