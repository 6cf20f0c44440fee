"""An ONNX file as the reference for `verify`, run by ONNX Runtime or by the onnx library."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from eshkol_import_onnx import runtime
from eshkol_import_onnx.faults import quiet
from eshkol_import_onnx.loading import holds_only_weights, load_model, parse_file
from eshkol_import_onnx.precision import float_types
from eshkol_import_onnx.protos import external_tensors, join_map_inputs, map_inputs, relocate
from eshkol_import_onnx.quantized.faithful import make_faithful, needs_care
from eshkol_import_onnx.quantized.without_rounding import remove_rounding
from eshkol_import_onnx.tensors import data_files, elements
from eshkol_lang.errors import EshkolError
from eshkol_port.files.identify import only_weights

Arrays = Mapping[str, np.ndarray]

_DEQUANTIZED = (
    "the port is dequantised, so it was compared with the original in which no activation is"
    " rounded; the original as it stands differs from both by its quantisation error"
)


class _OnnxFile:
    def __init__(self, path: Path, dequantize: bool) -> None:
        if holds_only_weights(proto := parse_file(path)):
            raise only_weights(path)
        self._path, self._model = path, load_model(proto, path)
        self._data = data_files(self._model)
        self._is_dequantized, self._maps = dequantize, map_inputs(proto.graph)
        self._declared = [copy.copy(each) for each in proto.graph.input if each.name in self._maps]
        self.notes: list[str] = []
        if dequantize and remove_rounding(proto := self._proto()):
            self._model = load_model(proto, path)
            self.notes.append(_DEQUANTIZED)
        self.float_types = float_types(self._model)
        self.input_shapes = {
            value.name: [
                size if isinstance(size, int) and size >= 0 else None for size in value.shape
            ]
            for value in self._model.content.graph.inputs
            if value.shape is not None
        }

    def weights(self) -> Arrays:
        stored = {name: x.const_value for name, x in self._model.content.graph.initializers.items()}
        for node in self._model.nodes:
            if node.op_type == "Constant" and "value" in node.attributes:
                stored[str(node.outputs[0].name)] = node.attributes["value"].as_tensor()
        kept = {
            n: x for n, x in stored.items() if x and (x.dtype.is_floating_point() or _is_code(x))
        }
        if self._is_dequantized and any(map(_is_code, kept.values())):
            return {}  # The port has other weights than these.
        return {name: elements(tensor, self._path) for name, tensor in kept.items()}

    def _labels(self) -> dict[str, str]:
        """Return what to call each computed value, by its name."""
        return {
            value.name: f"the {node.op_type} node {node.name or value.name}"
            + f", output {n}" * bool(n)
            for node in self._model.nodes
            for n, value in enumerate(node.outputs)
            if value.name and node.op_type != "Constant"
        }

    def _with_maps(self, inputs: Arrays) -> dict[str, Any]:
        feed: dict[str, Any] = dict(inputs)
        for name, parts in self._maps.items():
            feed[name] = dict(zip(*(feed.pop(part).tolist() for part in parts), strict=True))
        return feed

    def _without_maps(self, outputs: dict[str, Any]) -> Arrays:
        """A port gives a matrix in place of a ZipMap's rows."""
        for value in self._model.content.graph.outputs:
            node = value.producer()
            while node and node.op_type == "Identity" and node.inputs[0]:
                node = node.inputs[0].producer()
            if node and node.op_type == "ZipMap":
                labels = next(each.value for each in node.attributes.values() if each.value)
                rows = [[row[label] for label in labels] for row in outputs[str(value.name)]]
                outputs[str(value.name)] = np.array(rows, np.float32).reshape(-1, len(labels))
        return outputs

    def _proto(self) -> onnx.ModelProto:
        with quiet():
            proto = ir.to_proto(self._model.content)
        join_map_inputs(proto.graph, self._declared)
        return proto


def _is_code(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype not in (ir.DataType.BOOL, ir.DataType.STRING) and tensor.dtype.bitwidth <= 8


class OnnxRuntime(_OnnxFile):
    """The graph runs as it is written: the runtime's own rewrites are not what is being checked."""

    def __init__(self, path: Path, *, dequantize: bool = False) -> None:
        super().__init__(path, dequantize)
        nodes = self._model.content.graph.all_nodes()
        if needs_care(node.op_type for node in nodes) or self.notes:
            self.notes += make_faithful(proto := self._proto())
        if self.notes or any(file.resolve() != file.absolute() for file in self._data.values()):
            self._session = self._open(proto if self.notes else self._proto())
        else:
            self._session = runtime.open_session(path, path)
        self._showing: Any = None
        on_gpu = "CUDAExecutionProvider" in self._session.get_providers()
        self.name = f"ONNX Runtime {onnxruntime.__version__}{' with CUDA' * on_gpu} on {path.name}"

    def _open(self, proto: onnx.ModelProto) -> Any:
        """The runtime follows no link out of a folder, and a hub's cache is made of such links."""
        files = {location: file.resolve() for location, file in self._data.items()}
        home = Path(os.path.commonpath([x.parent for x in files.values() or [self._path]]))
        relocate(proto, {name: file.relative_to(home).as_posix() for name, file in files.items()})
        return runtime.open_session(proto.SerializeToString(), self._path, home)

    def __call__(self, inputs: Arrays) -> Arrays:
        return self._without_maps(runtime.run(self._session, self._with_maps(inputs)))

    def intermediates(self, inputs: Arrays) -> Arrays:
        labels = self._labels()
        if self._showing is None:
            make_faithful(proto := self._proto())
            shown = {output.name for output in proto.graph.output}
            proto.graph.output.extend(onnx.ValueInfoProto(name=n) for n in labels if n not in shown)
            self._showing = self._open(proto)
        results = runtime.run(self._showing, self._with_maps(inputs))
        return {label: results[name] for name, label in labels.items()}


class OnnxLibrary(_OnnxFile):
    """`onnx.reference`, in NumPy. It is slow, but runs some types that the runtime lacks."""

    def __init__(self, path: Path, *, dequantize: bool = False) -> None:
        from onnx.reference import ReferenceEvaluator

        super().__init__(path, dequantize)
        self.name = f"onnx.reference {onnx.__version__} on {path.name}"
        for tensor in external_tensors(proto := self._proto()):
            array = elements(ir.serde.deserialize_tensor(tensor), path)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        try:
            self._evaluator = ReferenceEvaluator(proto)
        except Exception as error:
            raise EshkolError("reference", f"onnx.reference cannot load {path}: {error}") from None

    def _values(self, inputs: Arrays) -> Any:
        try:
            with np.errstate(all="ignore"):
                return self._evaluator.run(None, self._with_maps(inputs), intermediate=True)
        except Exception as error:
            raise EshkolError("reference", f"onnx.reference refuses the inputs: {error}") from None

    def __call__(self, inputs: Arrays) -> Arrays:
        values = self._values(inputs)
        return self._without_maps({name: values[name] for name in self._evaluator.output_names})

    def intermediates(self, inputs: Arrays) -> Arrays:
        values = self._values(inputs)
        return {label: values[name] for name, label in self._labels().items()}
