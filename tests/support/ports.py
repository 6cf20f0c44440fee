"""What is asked of any port of a Python object."""

import numpy as np
import onnxruntime
from numpy.testing import assert_allclose

from eshkol_port import verify


def assert_faithful(model, original, inputs, expected, folder):
    """`expected` is the original's first output on `inputs`, which are unlike the samples."""
    report = verify(model, original, gradients=True)
    assert report.verdict == "pass", str(report)
    assert any(check.method == "reference" for check in report.checks)
    model.export(folder / "exported.onnx")
    session = onnxruntime.InferenceSession(
        folder / "exported.onnx", providers=["CPUExecutionProvider"]
    )
    exported = session.run(None, {name: np.asarray(x) for name, x in inputs.items()})[0]
    assert_allclose(exported, expected, rtol=1e-4, atol=1e-5)
