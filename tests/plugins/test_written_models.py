"""Models written by hand with the tensor library, exported and run in ONNX Runtime."""

import numpy as np
import pytest

from eshkol_port import EshkolError, load
from support.models import (
    assert_same_outputs,
    export,
    handwritten,
    normal,
    one_node,
    port,
    run_onnxruntime,
)


def model_of(folder, body, **weights):
    source = f"(require eshkol/nn) (define (forward p [x : (Tensor f32 [batch length 4])]) {body})"
    return load(handwritten(folder, source, **weights))


def assert_exports(model, folder, **options):
    exported = export(model, folder, **options)
    for shape in [(1, 2, 4), (2, 5, 4)]:
        feed = {"x": normal(*shape).round(1)}
        assert_same_outputs(run_onnxruntime(exported, feed), model(feed))


def test_the_further_ops_export_with_free_sizes(tmp_path):
    body = """(record :sorted (sort (flip x 1) 1) :order (argsort x -1 :descending #t)
                      :best (car (top-k x 2 :axis 1)) :marks (one-hot (argmax x) 4)
                      :spread (rsqrt (std x [1 2])) :det (det (reshape x batch length 2 2))
                      :ramp (matmul (eye length) (linspace 0 1 length)))"""
    assert_exports(model_of(tmp_path, body), tmp_path)


def test_the_layers_export_with_free_sizes(tmp_path):
    layers = [f"attention__{name}" for name in ("query", "key", "value", "output")]
    names = [*layers, "mix__up", "mix__down", "table"]
    weights = {f"{name}__weight": normal(4, 4, seed=seed) for seed, name in enumerate(names)}
    body = """(let* ([x (+ x (embedding (argmax x) p.table))]
                     [kept (> (gather x 0 :axis -1) 0)]
                     [y (multi-head-attention (rms-norm x) p.attention 2 :padding kept :causal #t)])
                (dropout (feed-forward y p.mix) 0.1 :training #f))"""
    assert_exports(model_of(tmp_path, body, **weights), tmp_path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(car (svd x))", "svd has no counterpart"),
        ("(real (cast x c64))", "c64 cannot be exported"),
    ],
)
def test_what_onnx_lacks_is_refused_by_name(body, expected, tmp_path):
    with pytest.raises(EshkolError, match=expected):
        export(model_of(tmp_path, body), tmp_path)


def test_a_model_takes_no_complex_numbers(tmp_path):
    with pytest.raises(EshkolError, match="complex64"):
        model_of(tmp_path, "x")({"x": np.ones((1, 1, 4), "complex64")})
    with pytest.raises(EshkolError, match="COMPLEX64"):
        port(one_node("Identity", [np.ones(1, "complex64")])[0], tmp_path)
