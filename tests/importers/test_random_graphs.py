"""Random graphs, with random attributes, shapes and opsets, against ONNX Runtime."""

from contextlib import suppress

import onnx
import pytest

from eshkol_import_onnx import backend
from support.models import assert_same_outputs
from support.random_graphs import RandomGraph, is_defined, run
from support.seeds import check_each

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def check(seed, folder):
    graph = RandomGraph(seed, count=6)
    original, feeds = graph.model(), [graph.feed]
    if not is_defined(graph, graph.feed):
        return
    model = backend.prepare(original).model
    model.export(folder / "export.onnx", force=True)
    exported = onnx.load(folder / "export.onnx")
    with suppress(Exception):  # Its constants may not suit other sizes.
        run(original, other := graph.other_feed())
        feeds.append(other)
    for feed in (each for each in feeds if is_defined(graph, each)):
        expected = run(original, feed)
        assert_same_outputs(model(feed), expected, 1e-4)
        assert_same_outputs(run(exported, feed), expected, 1e-4)


@pytest.mark.parametrize(
    "seeds",
    [
        range(15),
        pytest.param(range(15, 30), marks=pytest.mark.full),
        pytest.param(range(30, 1500), marks=pytest.mark.exhaustive),
    ],
)
def test_a_random_graph_agrees_with_onnxruntime_in_both_directions(seeds, tmp_path):
    check_each(seeds, lambda seed: check(seed, tmp_path))
