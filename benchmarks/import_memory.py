"""The peak memory of `eshkol-port import`, as a ratio to the size of a model of 1.1 GB.

    python benchmarks/import_memory.py

The model is a stack of dense layers. Its weights lie in the ONNX file or beside it, and as `linear`
takes them or transposed.
"""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path

from race.turns import in_new_process, peak_memory

WIDTH, LAYERS = 4096, 16


def _write(path: Path, is_external: bool, is_transposed: bool) -> None:
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(LAYERS):
        name = f"layers.{n}.weight"
        weights.append(numpy_helper.from_array(random.random((WIDTH, WIDTH), np.float32), name))
        nodes.append(helper.make_node("Gemm", [f"x{n}", name], [f"y{n}"], transB=is_transposed))
        nodes.append(helper.make_node("Tanh", [f"y{n}"], [f"x{n + 1}"]))
    x, y = (
        helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, ["batch", WIDTH])
        for n in (0, LAYERS)
    )
    model = helper.make_model(helper.make_graph(nodes, "dense", [x], [y], weights))
    onnx.save(model, path, save_as_external_data=is_external, location="data")


def _peak_of_import(path: Path) -> int:
    from eshkol_port.cli import main

    assert main(["import", str(path), "-o", str(path.with_name("port"))]) == 0
    return peak_memory(os.getpid())


if __name__ == "__main__":
    for external, transposed in itertools.product((False, True), repeat=2):
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(_write, path := Path(folder, "dense.onnx"), external, transposed)
            size = sum(each.stat().st_size for each in Path(folder).iterdir())
            peak = in_new_process(_peak_of_import, path)
        print(f"{external=}, {transposed=}: {peak / 1e6:.0f} MB, {peak / size:.2f} of the model")
