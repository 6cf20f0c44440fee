"""Each rewriting rule recognises its spellings, and keeps the values of what only resembles one."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from eshkol_import_onnx import backend
from support.builder import Builder
from support.models import assert_round_trip, assert_same_outputs, export, port, run_onnxruntime
from support.near_misses import MAKERS
from support.seeds import check_each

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
        pytest.param(range(4, 10), marks=pytest.mark.full),
        pytest.param(range(10, 400), marks=pytest.mark.exhaustive),
    ],
)
def test_a_spelling_is_recognised_and_a_near_miss_keeps_its_values(maker, seeds, tmp_path):
    check_each(seeds, lambda seed: check(maker, seed, tmp_path))


def attending(g, hide):
    q, k, v = (g.input(name, "b", "t" if name == "q" else "k", 2) for name in "qkv")
    return g.Softmax(hide(q @ g.Transpose(k, perm=[0, 2, 1]))) @ v


def test_an_export_gives_zeros_only_to_a_query_without_keys_and_hides_no_other_nan(tmp_path):
    g = Builder()
    original = g.model(attending(g, lambda scores: scores + g.input("bias", "t", "k")))
    feed = g.feed(b=2, t=3, k=3)
    feed["k"][0, 1], feed["bias"][2] = np.nan, -np.inf
    expected = run_onnxruntime(original, feed, optimized=False)
    expected["out0"][:, 2] = 0
    exported = export(port(original, tmp_path), tmp_path)
    assert np.isnan(expected["out0"][0, 0]).all()
    assert_same_outputs(run_onnxruntime(exported, feed, optimized=False), expected)
    assert "(where " not in port(exported, tmp_path).source


def test_a_triangle_of_another_width_than_the_keys_is_not_causal(tmp_path):
    g = Builder()

    def hide(scores):
        rows, columns = g.size(scores, 1), g.size(g.input("other", "u"), 0)
        ones = g.Expand(True, g.sizes(rows, columns))
        return g.Where(g.Trilu(ones, columns - rows, upper=0), scores, -2.0)

    assert_round_trip(g.model(attending(g, hide)), [g.feed(b=1, t=3, k=3, u=1)], tmp_path)


def test_an_operand_of_a_product_keeps_its_expansion(tmp_path):
    g = Builder()
    a, k, v = (g.Reshape(g.input(name, 1, 2, 2, 2), [2, 2, 2]) for name in "akv")
    y = (a + g.Expand(g.input("u", 2), [2, 2, 2]) @ k) @ v
    assert_round_trip(g.model(g.Reshape(y, [1, 2, 2, 2])), [g.feed()], tmp_path)


def test_booleans_compare_with_a_constant(tmp_path):
    g = Builder()
    mask = g.input("m", 3, dtype="bool")
    assert_round_trip(
        g.model(g.Equal(mask, True), g.Equal(mask, [False] * 3)), [g.feed()], tmp_path
    )


@pytest.mark.parametrize("length", [3, 9])
@pytest.mark.parametrize("is_stored", [True, False])
def test_a_triangle_of_minus_infinity_is_causal(length, is_stored, tmp_path):
    g, low = Builder(), np.full((length, length), -np.inf, "float32")
    x = g.input("x", "b", length, 2)
    bias = np.triu(low, 1) if is_stored else g.Trilu(g.Expand(-np.inf, [length] * 2), 1)
    original = g.model(g.Softmax(x @ g.Transpose(x, perm=[0, 2, 1]) + bias) @ x)
    assert ":causal #t" in assert_round_trip(original, [g.feed(b=2)], tmp_path).source


def test_coordinates_that_are_no_positions_still_pick_elements(tmp_path):
    g = Builder()
    original = g.model(g.GatherND(g.input("x", "n", 2), g.input("at", "n", 2, dtype="int64")))
    assert_round_trip(original, [g.feed(n=2)], tmp_path)
