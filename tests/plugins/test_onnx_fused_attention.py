"""ONNX Runtime's own attention operators."""

import numpy as np
import pytest

from eshkol_lang.errors import EshkolError
from support.layers import assert_agrees, feed_of, maybe, node_model, pick, seeds
from support.models import assert_same_outputs, normal, port, run_onnxruntime

pytestmark = pytest.mark.usefixtures("quickly_compiled")

FREE = {3: "batch", 5: "length", 7: "past", 9: "others", 12: "total", 6: "bounds", 11: "bounds"}
ANGLES = normal(20, 8)


def mask_of(form, batch, length, total):
    ends = np.resize([total, 1, total - 1], batch)
    forms = {
        "keys": normal(batch, total) > 0,
        "pairs": normal(batch, length, total) > 0,
        "ends": ends,
        "bounds": [*ends, *np.resize([1, 0], batch)],
        "long": [*ends, *[0] * (2 * batch + 2)],
    }
    return np.int32(forms[form]) if form else None


def usual_attributes(random):
    # A mild filter shows whether a masked key is lowered or hidden.
    lowered = pick(random, -3.0, -3.0, float(np.finfo("float32").min))
    attributes = {"num_heads": 2, "mask_filter_value": lowered, "scale": maybe(random, 0.3)}
    return attributes | {"unidirectional": maybe(random, 1)}


@pytest.mark.parametrize("seed", seeds(36))
def test_attention_agrees_with_onnxruntime_at_two_sizes(seed, tmp_path):
    random = np.random.default_rng(seed)
    form = ["bounds", "keys", "ends", "pairs", "long", None][seed % 6]
    has_past, has_bias = pick(random, (True, False), (False, True), (False, False))
    widths = [8, 8, 8 if has_past else pick(random, 4, 8)]

    def inputs(batch, length, past):
        total, projection = length + past * has_past, normal(10, sum(widths)) / 3
        return [
            *(normal(batch, length, 10), projection.tolist(), normal(sum(widths)).tolist()),
            mask_of(form, batch, length, total),
            normal(2, batch, 2, past, 4) if has_past else None,
            normal(1, 2, length, total) if has_bias else None,
        ]

    attributes = usual_attributes(random) | {"qkv_hidden_sizes": widths}
    operator, outputs = "com.microsoft.Attention", 1 + has_past
    model, feed = node_model(operator, inputs(3, 5, 7), 17, outputs, FREE, **attributes)
    assert_agrees(model, [feed, feed_of(inputs(1, 1, 2))], tmp_path, (17, 23))


@pytest.mark.parametrize("seed", seeds(40))
def test_multi_head_attention_agrees_with_onnxruntime_at_two_sizes(seed, tmp_path):
    random = np.random.default_rng(seed)
    form = pick(random, "keys", "ends", "pairs", "long", None)
    kind = ["past", "cross", "heads", "self"][seed % 4]
    has_bias, has_scores = random.random(2) < 0.5

    def inputs(batch, length, past, others):
        keys = length if kind in ("self", "past") else others
        total = keys + past * (kind == "past")
        shape = (batch, 2, keys, 4) if kind == "heads" else (batch, keys, 8)
        return [
            *(normal(batch, length, 8), normal(*shape, seed=1), normal(*shape, seed=2)),
            normal(24).tolist() if has_bias else None,
            mask_of(form, batch, length, total),
            normal(batch, 1, length, total) if has_scores else None,
            *(normal(batch, 2, past, 4, seed=i) if kind == "past" else None for i in (0, 1)),
        ]

    operator, outputs = "com.microsoft.MultiHeadAttention", pick(random, 3, 4)
    attributes = usual_attributes(random)
    model, feed = node_model(operator, inputs(3, 5, 7, 9), 17, outputs, FREE, **attributes)
    assert_agrees(model, [feed, feed_of(inputs(1, 1, 2, 3))], tmp_path, (17, 23))


@pytest.mark.full
def test_multi_head_attention_writes_into_a_shared_buffer(tmp_path):
    new, old = ([normal(*shape, seed=i) for i in range(3)] for shape in ((3, 2, 8), (3, 2, 7, 4)))
    inputs = [*new, None, None, None, *old[:2], np.int32([2])]
    model, feed = node_model("com.microsoft.MultiHeadAttention", inputs, 17, 3, num_heads=2)
    assert_agrees(model, [feed, feed | {"in8": np.int32([5])}], tmp_path)


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.full), *seeds(40)[1:]])
def test_group_query_attention_agrees_with_onnxruntime_as_it_decodes(seed, tmp_path):
    random = np.random.default_rng(seed)
    is_packed, has_ids, has_bias, has_sinks = random.random(4) < 0.4
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": int(seed % 2 == 0)}
    attributes |= {"scale": maybe(random, 0.3), "softcap": maybe(random, 2.0)}
    attributes |= {"rotary_interleaved": maybe(random, 1), "smooth_softmax": maybe(random, 1)}
    attributes |= pick(random, {}, {"causal": 0}, {"local_window_size": 3})
    attributes |= {"qk_output": pick(random, None, None, 1, 2)}

    def inputs(length, past, lengths, total):
        batch, widths = len(lengths), [128] if is_packed else [64, 32, 32]
        tensors = [normal(batch, length, width, seed=i) for i, width in enumerate(widths)]
        return [
            *[*tensors, None, None][:3],
            *(normal(batch, 2, past, 16, seed=i) for i in (0, 1)),
            *(np.int32(lengths) - 1, np.int32([total])),
            *(f(ANGLES).tolist() if attributes["do_rotary"] else None for f in (np.cos, np.sin)),
            np.arange(batch * length)[::-1].reshape(batch, length) % 6 if has_ids else None,
            normal(batch, 1, length, total) if has_bias else None,
            normal(4).tolist() if has_sinks else None,
        ]

    outputs = 4 if attributes["qk_output"] else 3
    operator, buffered = "com.microsoft.GroupQueryAttention", inputs(5, 7, [12] * 3, 12)
    model, _ = node_model(operator, buffered, 17, outputs, FREE, **attributes)
    # ONNX Runtime's own kernels differ in what a window shows to the padding after a prompt.
    padded = [4, 4] if "local_window_size" in attributes else [4, 2]
    steps = [(4, 0, padded, 4), (1, 4, [5, 3], 5), (1, 8, [6, 2], 6), (3, 4, [7], 7)]
    assert_agrees(model, [feed_of(inputs(*step)) for step in steps], tmp_path, (17, 24))


def test_group_query_attention_takes_a_padded_chunk(tmp_path):
    new = [normal(2, 3, width, seed=i) for i, width in enumerate([32, 16, 16])]
    old = [normal(2, 1, 8, 16, seed=i) for i in (0, 1)]
    tables = [np.cos(ANGLES), np.sin(ANGLES)]
    inputs = [*new, *old, np.int32([4, 2]), np.int32(8), *tables, *[None] * 7, np.int32([2, 3])]
    attributes = {"num_heads": 2, "kv_num_heads": 1, "do_rotary": 1}
    model, feed = node_model("com.microsoft.GroupQueryAttention", inputs, 17, 3, **attributes)
    ours, theirs = port(model, tmp_path)(feed), run_onnxruntime(model, feed)
    theirs["out0"][0, 2] = ours["out0"][0, 2]  # The padding's output is not specified.
    assert_same_outputs(ours, theirs)


@pytest.mark.parametrize("is_partial", [False, True])
def test_rotary_embedding_agrees_with_onnxruntime_at_two_sizes(is_partial, tmp_path):
    def inputs(batch, length):
        ids = np.arange(batch * length).reshape(batch, length) if is_partial else np.array([2])
        return [normal(batch, length, 64), ids, np.cos(ANGLES).tolist(), np.sin(ANGLES).tolist()]

    attributes = (
        {"num_heads": 2, "rotary_embedding_dim": 16, "interleaved": 1} if is_partial else {}
    )
    model, feed = node_model(
        "com.microsoft.RotaryEmbedding", inputs(3, 5), 17, 1, FREE, **attributes
    )
    assert not assert_agrees(model, [feed, feed_of(inputs(1, 1))], tmp_path, (17, 23)).params


@pytest.mark.parametrize("heads", [(4, 2, 2), pytest.param((1, 2, 4), marks=pytest.mark.full)])
def test_linear_attention_agrees_with_onnxruntime_at_two_sizes(heads, tmp_path):
    def inputs(batch, length):
        q, k, v = (normal(batch, length, 4 * count, seed=i) / 2 for i, count in enumerate(heads))
        gate = abs(normal(batch, length, heads[2]))
        return [q, k, v, normal(batch, heads[2], 4, 4), -gate, np.tanh(gate)]

    attributes = {"q_num_heads": heads[0], "kv_num_heads": heads[2]}
    model, feed = node_model(
        "com.microsoft.LinearAttention", inputs(3, 5), 17, 2, FREE, **attributes
    )
    assert_agrees(model, [feed, feed_of(inputs(1, 1))], tmp_path, (None,))


@pytest.mark.full
def test_packed_inputs_give_what_separate_ones_do(tmp_path):
    packed, operator = normal(2, 3, 2, 3, 4), "com.microsoft.MultiHeadAttention"
    apart = [packed[:, :, :, i].reshape(2, 3, 8) for i in range(3)]
    expected = run_onnxruntime(*node_model(operator, apart, num_heads=2))
    for inputs in ([packed], [apart[0], packed[:, :, :, 1:]]):
        model, feed = node_model(operator, inputs, num_heads=2)
        assert_same_outputs(port(model, tmp_path)(feed), expected)


PROJECTED = [normal(1, 2, 8), normal(8, 24), normal(24)]
GROUPED = [normal(1, 2, 32), None, None, None, None, np.int32([1]), np.int32([2])]


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Attention", PROJECTED, {"do_rotary": 1}, "do_rotary = 1"),
        ("Attention", [*PROJECTED, np.ones((1, 1, 2, 2), "int32")], {}, "a mask of rank 4"),
        (
            "Attention",
            [*PROJECTED, np.int32([1, 1, 1])],
            {},
            "a mask of 3 entries for a batch of 1",
        ),
        ("GroupQueryAttention", GROUPED, {"k_quant_type": "PER_TENSOR"}, "k_quant_type = PER"),
        ("GroupQueryAttention", GROUPED, {"sliding_window_cache": 1}, "sliding_window_cache = 1"),
    ],
)
def test_a_use_without_a_translation_is_refused(op_type, inputs, attributes, message, tmp_path):
    heads = {"num_heads": 2, "kv_num_heads": 1 if "Group" in op_type else None}
    with pytest.raises(EshkolError, match=message):
        port(node_model(f"com.microsoft.{op_type}", inputs, **heads, **attributes)[0], tmp_path)
