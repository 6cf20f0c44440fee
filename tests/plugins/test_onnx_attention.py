"""The standard's Attention, RotaryEmbedding and TensorScatter, and the ops behind them."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.attention import attention
from support.layers import assert_agrees, feed_of, maybe, node_model, pick, seeds
from support.models import export, handwritten, normal, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

FREE = {3: "batch", 5: "queries", 7: "keys", 9: "past", 16: "total"}


@pytest.mark.parametrize("seed", seeds(80))
def test_random_attention_agrees_with_onnxruntime_at_two_sizes(seed, tmp_path):
    random = np.random.default_rng(seed)
    shared, is_flat = pick(random, 1, 2, 4), pick(random, False, True)
    masking, cache = pick(random, None, bool, float), pick(random, None, "past", "lengths")

    def inputs(batch, queries, keys, past):
        total = keys + past * (cache == "past")
        sizes = (4, queries, 6), (shared, keys, 6), (shared, keys, 2)
        q, k, v = (normal(batch, *((n, h * w) if is_flat else (h, n, w))) for h, n, w in sizes)
        mask = normal(batch, 1, queries, total)
        mask[0, 0, 0] = -np.inf
        pasts = [normal(batch, shared, past, w) if cache == "past" else None for w in (6, 2)]
        lengths = np.resize([keys, 1, 2], batch) if cache == "lengths" else None
        return [q, k, v, {bool: mask > -0.5, float: mask}.get(masking), *pasts, lengths]

    attributes = {"q_num_heads": 4, "kv_num_heads": shared} if is_flat else {}
    attributes |= {"is_causal": maybe(random, 1), "scale": maybe(random, 0.3)}
    attributes |= {"softcap": maybe(random, 1.5)}
    outputs = 3 if cache == "past" else 1
    model, feed = node_model("Attention", inputs(3, 5, 7, 9), 24, outputs, FREE, **attributes)
    assert_agrees(model, [feed, feed_of(inputs(1, 2, 1, 0))], tmp_path, (17, 23))


@pytest.mark.parametrize("seed", seeds(16))
def test_rotary_embedding_agrees_with_onnxruntime_at_two_sizes(seed, tmp_path):
    interleaved, is_flat, is_partial, has_ids = (bool((5 * seed + 3) & bit) for bit in (1, 2, 4, 8))
    angles = 2 if is_partial else 4

    def inputs(batch, length):
        x = normal(batch, length, 16) if is_flat else normal(batch, 2, length, 8)
        table = normal(*((11,) if has_ids else (batch, length)), angles)
        ids = np.arange(batch * length).reshape(batch, length) % 11
        return [x, np.cos(table), np.sin(table), ids if has_ids else None]

    attributes = {
        "interleaved": interleaved,
        "num_heads": 2,
        "rotary_embedding_dim": 4 * is_partial,
    }
    free = {3: "batch", 5: "length"}
    model, feed = node_model("RotaryEmbedding", inputs(3, 5), 23, 1, free, **attributes)
    assert_agrees(model, [feed, feed_of(inputs(1, 1))], tmp_path, (17, 23))


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_a_cache_is_written_where_each_example_says(mode, tmp_path):
    at = np.array([0, 2, 6 if mode == "circular" else 1])
    inputs = [normal(3, 2, 7, 4), normal(3, 2, 5, 4), at]
    model, feed = node_model("TensorScatter", inputs, 24, 1, FREE, mode=mode)
    other = feed_of([normal(1, 2, 2, 4), normal(1, 2, 1, 4), np.array([1])])
    ported = assert_agrees(model, [feed, other], tmp_path, (17, 24))
    with pytest.raises(EshkolError, match="no room for 5 positions from -1 on"):
        ported(feed | {"in2": at - 1})


@pytest.mark.parametrize("hiding", ["mask", "bias"])
def test_a_query_that_sees_no_key_has_a_gradient_of_zero(hiding):
    seen = np.tri(3, k=-1) > 0
    options = (
        {"mask": seen} if hiding == "mask" else {"bias": np.float32(np.where(seen, 0, -np.inf))}
    )
    tensors = [normal(2, 3, 4, seed=seed) for seed in range(3)]
    slopes = jax.jit(jax.grad(lambda xs: attention(*xs, **options).sum()))(tensors)
    assert all(np.isfinite(slope).all() for slope in slopes)
    assert not slopes[0][:, 0].any()
    assert slopes[0][:, 2].all()


@pytest.mark.parametrize("opset", [17, 23])
@pytest.mark.full
def test_source_written_by_hand_agrees_with_the_library_and_exports(opset, tmp_path):
    source = """(require eshkol/attention eshkol/layers)
      (define (forward p [x : (Tensor f32 [batch n 8])] [angles : (Tensor f32 [n 2])])
        (let* ([h (split-heads x 2)]
               [wide (concat [angles angles] -1)]
               [halves (split h 2 -1)]
               [k (+ (* h (cos wide)) (* (concat [(- halves.1) halves.0] -1) (sin wide)))]
               [q (slice h [1 #f] :axis 2)])
          (record :ours (attention q (rotary h (cos wide) (sin wide)) h :causal #t)
                  :library (scaled-dot-product-attention q k h :causal #t))))"""
    model = eshkol_port.load(handwritten(tmp_path, source))
    feed = {"x": normal(3, 5, 8), "angles": normal(5, 2)}
    expected = model(feed)["library"]
    assert_allclose(model(feed)["ours"], expected, 1e-5, 1e-6)
    exported = run_onnxruntime(export(model, tmp_path, opset=opset), feed)
    assert_allclose(exported["ours"], expected, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], "cannot share 2 heads of keys among 3"),
        ([(1, 2, 4)] * 3, "needs its numbers of heads"),
        ([(1, 1, 2, 4)] * 3 + [(3, 2)], "cannot broadcast"),
    ],
)
def test_attention_of_shapes_that_do_not_fit_is_refused(shapes, message, tmp_path):
    with pytest.raises(EshkolError, match=message):
        port(node_model("Attention", [normal(*shape) for shape in shapes], 23)[0], tmp_path)


@pytest.mark.parametrize("causal", [0, 1])
def test_a_row_of_the_least_float_is_a_plain_average_in_the_export_too(causal, tmp_path):
    values, bias = normal(1, 1, 3, 4), np.full((3, 3), np.finfo("float32").min)
    model, feed = node_model("Attention", [values, values, values, bias], 23, is_causal=causal)
    seen = np.tri(3) if causal else np.ones((3, 3))
    ported = port(model, tmp_path)
    for outputs in (ported(feed), run_onnxruntime(export(ported, tmp_path), feed)):
        assert_allclose(outputs["out0"], seen / seen.sum(1, keepdims=True) @ values, 1e-5, 1e-6)


def test_with_a_fill_a_query_that_sees_no_key_takes_the_mean_of_the_values():
    x, values = normal(2, 3), normal(2, 3, seed=1)
    y = attention(x, x, values, mask=np.array([[False, False], [True, False]]), fill=-1e9)
    assert_allclose(y, [values.mean(0), values[0]], 1e-6)
