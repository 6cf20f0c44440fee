"""Whatever is not refused is right: ONNX's node tests, and random graphs."""

from contextlib import suppress

import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_import_onnx import backend
from eshkol_lang.errors import EshkolError
from support import node_cases
from support.public_dialect import run_portable
from support.random_graphs import RandomGraph, is_defined, run

pytestmark = [pytest.mark.exhaustive, pytest.mark.usefixtures("quickly_compiled")]


def exported(original, folder):
    try:
        backend.prepare(original).model.export(folder / "out", portable=True)
    except EshkolError as refusal:
        pytest.skip(refusal.message)
    return folder / "out"


def assert_agrees(folder, feed, outputs, name=""):
    for actual, expected in zip(run_portable(folder, feed), outputs, strict=True):
        tolerance = 1e-4 if expected.itemsize > 2 else 2**-6
        wanted = np.atleast_1d(expected).astype(float)
        assert_allclose(actual, wanted, 10 * tolerance, tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize("seed", range(1000))
def test_a_random_graph(seed, tmp_path):
    graph = RandomGraph(seed, count=3)
    original, feeds = graph.model(), [graph.feed]
    if not is_defined(graph, graph.feed):
        pytest.skip("its result is not defined")
    folder = exported(original, tmp_path)
    with suppress(Exception):  # Its constants may not suit other sizes.
        run(original, other := graph.other_feed())
        feeds.append(other)
    for feed in (each for each in feeds if is_defined(graph, each)):
        try:
            assert_agrees(folder, feed, run(original, feed).values())
        except EshkolError as error:
            if "too small" not in error.message:  # A tensor on the way has no elements.
                raise


def test_the_node_tests(tmp_path):
    passed = 0
    for name, case in node_cases.load().items():
        with suppress(pytest.skip.Exception):
            folder = exported(case.model, tmp_path / name)
            for feed, outputs in node_cases.data_sets(case):
                assert_agrees(folder, feed, outputs, name)
            passed += 1
    assert passed >= 900
