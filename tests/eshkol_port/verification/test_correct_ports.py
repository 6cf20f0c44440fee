import numpy as np
import onnx
import pytest

from eshkol_port import import_model, verify
from support.originals import ORIGINALS, in_float16


@pytest.mark.full
@pytest.mark.parametrize("seeds", [3, pytest.param(20, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("narrow", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("name", ORIGINALS)
def test_no_correct_port_fails_with_any_seed(name, narrow, seeds, tmp_path):
    """Each seed draws new inputs, and every fifth new weights, whose gradients are checked too."""
    for seed in range(seeds):
        if is_new := seed % 5 == 0:
            original = ORIGINALS[name](np.random.default_rng(seed))
            onnx.save(in_float16(original) if narrow else original, tmp_path / "model.onnx")
            model = import_model(tmp_path / "model.onnx")
        report = verify(model, seed=seed, gradients=is_new)
        assert report.verdict == "pass", f"with the seed {seed}\n{report}"
