"""The forms of normalisation and of losses that onnx's node cases leave out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_lang.errors import EshkolError
from support.layers import assert_agrees, feed_of, node_model
from support.models import export, normal, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def positive(count, *shape):
    return [abs(normal(*shape, seed=seed)) for seed in range(count)]


NORMS = [
    ("BatchNormalization", positive(4, 4), {"opset": 9, "outputs": 5, "momentum": 0.7}),
    ("BatchNormalization", positive(4, 4), {"opset": 15, "outputs": 3, "training_mode": 1}),
    ("BatchNormalization", positive(4, 4, 2, 5), {"opset": 7, "spatial": 0}),
    ("GroupNormalization", positive(2, 2), {"opset": 18, "num_groups": 2}),
    ("LayerNormalization", positive(2, 5), {"opset": 11, "outputs": 3}),
    ("SimplifiedLayerNormalization", positive(1, 2, 5), {"opset": 14, "outputs": 2, "axis": 2}),
    ("LpNormalization", [], {"p": 1, "axis": 0}),
    ("MeanVarianceNormalization", [], {"opset": 7, "across_channels": 1, "normalize_variance": 1}),
    ("MeanVarianceNormalization", [], {"opset": 13, "axes": [1, -1]}),
]


@pytest.mark.parametrize(("op_type", "weights", "options"), NORMS, ids=[row[0] for row in NORMS])
def test_a_norm_agrees_with_onnxruntime_at_two_sizes(op_type, weights, options, tmp_path):
    model, feed = node_model(op_type, [normal(3, 4, 2, 5), *weights], free={3: "batch"}, **options)
    assert_agrees(model, [feed, feed | {"in0": normal(2, 4, 2, 5)}], tmp_path)


@pytest.mark.full
def test_batch_norm_of_halves_takes_its_statistics_in_float32(tmp_path):
    x = normal(6, 2, dtype="float16") * 1000  # Its squares overflow.
    model, feed = node_model("BatchNormalization", [x, *positive(4, 2)], 15, 3, training_mode=1)
    ported, wide, (scale, bias, _, variance) = port(model, tmp_path), np.float64(x), positive(4, 2)
    for outputs in (ported(feed), run_onnxruntime(export(ported, tmp_path), feed)):
        expected = (wide - wide.mean(0)) / wide.std(0) * scale + bias
        assert_allclose(outputs["out0"], np.float16(expected), 1e-3, strict=True)
        assert_allclose(outputs["out2"], 0.9 * variance + 0.1 * wide.var(0), 1e-5)


def test_gemm_of_integers_is_exact(tmp_path):
    a, b, c = np.array([[2**53 + 1, 1]]), np.array([[1], [2]]), np.array([5])
    model, feed = node_model("Gemm", [a, b, c], alpha=3.0, beta=-1.0)
    assert_array_equal(port(model, tmp_path)(feed)["out0"], 3 * a @ b - c, strict=True)


def test_an_ignored_label_counts_for_nothing_at_two_sizes(tmp_path):
    def inputs(batch):
        return [normal(batch, 4), np.resize([1, -100, 3], batch), [0.5, 1.0, 2.0, 3.0]]

    model, feed = node_model(
        "SoftmaxCrossEntropyLoss", inputs(3), 13, 2, {3: "n"}, ignore_index=-100
    )
    assert not assert_agrees(model, [feed, feed_of(inputs(5))], tmp_path).params


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("LpNormalization", [], {"p": 3}, "p = 3"),
        ("BatchNormalization", positive(4, 4), {"outputs": 3}, "statistics only when training"),
        ("LayerNormalization", positive(1, 4), {"stash_type": 6}, "a float type as its stash_type"),
        ("SoftmaxCrossEntropyLoss", [[0, 1]], {"reduction": "max"}, "reduction = max"),
    ],
)
def test_what_has_no_meaning_is_refused(op_type, inputs, options, message, tmp_path):
    with pytest.raises(EshkolError, match=message):
        port(node_model(op_type, [normal(2, 4), *inputs], **options)[0], tmp_path)
