"""Each rewriting rule recognises its spellings, and keeps the values of what only resembles one."""

from pathlib import Path

import onnx
import pytest

from eshkol_import_onnx import backend
from support.builder import Builder
from support.models import assert_same_outputs, run_onnxruntime
from support.near_misses import MAKERS

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def check(maker, seed, folder):
    outputs, expected = maker(g := Builder(seed))
    original = g.model(*outputs)
    model = backend.prepare(original).model
    assert (expected or "") in model.source
    model.export(path := Path(folder, "export.onnx"), force=True)
    exported = onnx.load(path)
    for feed in (g.feed(b=3, t=4), g.feed(b=2, t=1))[: 1 + seed % 2]:
        wanted = run_onnxruntime(original, feed, optimized=False)
        assert_same_outputs(model(feed), wanted)
        assert_same_outputs(run_onnxruntime(exported, feed, optimized=False), wanted)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize(
    "seeds",
    [
        range(4),
        pytest.param(range(4, 24), marks=pytest.mark.full),
        pytest.param(range(24, 400), marks=pytest.mark.exhaustive),
    ],
)
def test_a_spelling_is_recognised_and_a_near_miss_keeps_its_values(maker, seeds, tmp_path):
    for seed in seeds:
        try:
            check(maker, seed, tmp_path)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
