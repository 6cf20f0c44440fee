"""A StableHLO file that was exported from here, compiled by XLA for each set of shapes."""

from __future__ import annotations

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import refine_polymorphic_shapes
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from eshkol_export_stablehlo import modules
from eshkol_lang.errors import EshkolError


class OnXla:
    def __init__(self, path: Path) -> None:
        self.name, self._content = f"XLA on {path.name}", path.read_bytes()
        self._executables: dict[Any, Any] = {}
        try:
            with modules.opened(self._content) as module:
                self._inputs, self._outputs = modules.names_of_ends(module)
        except (ValueError, KeyError, ir.MLIRError):
            self._outputs = []
        if not self._outputs:
            message = f"{path} is not StableHLO as eshkol-port writes it"
            raise EshkolError("reference", message, hint="export it again")

    def __call__(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        device = jax.local_devices(backend="cpu")[0]
        try:
            with jax.enable_x64(True):
                arrays = [jax.device_put(inputs[name], device) for name in self._inputs]
                if (shapes := tuple(x.shape for x in arrays)) not in self._executables:
                    self._executables[shapes] = device.client.compile_and_load(
                        self._with_shapes(shapes), [device], get_compile_options(1, 1)
                    )
                results = self._executables[shapes].execute(arrays)
        except (ValueError, KeyError, jax.errors.JaxRuntimeError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise EshkolError("reference", f"{self.name} refuses the inputs: {reason}") from None
        return dict(zip(self._outputs, map(np.asarray, results), strict=True))

    def _with_shapes(self, shapes: tuple[tuple[int, ...], ...]) -> bytes:
        """Return the module under a `main` of fixed shapes, from which all the others follow."""
        with modules.opened(self._content) as module:
            free = modules.main_of(module)
            ir.SymbolTable.set_symbol_name(free, "with_free_sizes")
            ir.SymbolTable.set_visibility(free, "private")
            pairs = zip(shapes, free.type.inputs, strict=True)
            types = [ir.RankedTensorType.get(shape, x.element_type) for shape, x in pairs]
            with ir.InsertionPoint(module.body):
                main = func.FuncOp("main", (types, free.type.results))
            with ir.InsertionPoint(main.add_entry_block()):
                freed = map(stablehlo.convert, free.type.inputs, main.arguments)
                func.ReturnOp(func.CallOp(free, [*freed]).results)
            module.operation.write_bytecode(file := io.BytesIO())
        return refine_polymorphic_shapes(
            file.getvalue(), enable_shape_assertions=True, validate_static_shapes=True
        )
