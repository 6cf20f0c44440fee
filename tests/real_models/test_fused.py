"""Graphs that ONNX Runtime's tools have fused."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import eshkol_port
from support.models import assert_same_outputs, export, normal, port, run_onnxruntime

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

DECODER = """
<ir_version: 10, opset_import: ["": 14, "com.microsoft": 1]>
decoder (int64[batch, length] input_ids, int64[batch, total] attention_mask,
         float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value)
    => (float[batch, length, 11] logits,
        float[batch, 2, total, 16] present_key, float[batch, 2, total, 16] present_value)
    <int64[1] one = {1}, int64 second = {1}> {
  kept = ReduceSum(attention_mask, one)
  last = Sub(kept, one)
  seqlens = Cast<to = 6>(last)
  shape = Shape(attention_mask)
  count = Gather(shape, second)
  total = Cast<to = 6>(count)
  x = Gather(embedding, input_ids)
  h = SimplifiedLayerNormalization<epsilon = 1e-5>(x, gain)
  qkv = MatMul(h, projection)
  y, present_key, present_value = com.microsoft.GroupQueryAttention
    <num_heads = 4, kv_num_heads = 2, do_rotary = 1, local_window_size = -1, softcap = 0.0>
    (qkv, "", "", past_key, past_value, seqlens, total, cos_cache, sin_cache)
  z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 1e-5>(x, y, gain)
  logits = MatMul(z, head)
}
"""


def test_minilm_after_the_transformer_optimizer_matches_and_exports(tmp_path):
    from huggingface_hub import hf_hub_download
    from onnxruntime.transformers.optimizer import optimize_model

    original, fused = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        tmp_path / "m.onnx",
    )
    optimize_model(original, "bert", num_heads=12, hidden_size=384).save_model_to_file(str(fused))
    operators = {node.op_type for node in onnx.load(fused).graph.node}
    assert {"Attention", "EmbedLayerNormalization", "SkipLayerNormalization"} <= operators
    model = eshkol_port.import_model(fused)
    assert model.source.count("(attention ") == 1
    mask = np.int64(np.arange(17) < [[17], [3], [9]])
    ids = np.random.default_rng(0).integers(0, 30522, mask.shape)
    feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
    expected = run_onnxruntime(original, feed)
    assert_same_outputs(model(feed), expected)
    assert_same_outputs(run_onnxruntime(export(model, tmp_path), feed), expected)


def decoder():
    model, angles = onnx.parser.parse_model(DECODER), np.outer(np.arange(256), 0.5 ** np.arange(8))
    weights = {"embedding": normal(11, 64), "gain": normal(64), "head": normal(64, 11) / 8}
    weights |= {"projection": normal(64, 128) / 8}
    weights |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float32(x), name) for name, x in weights.items()
    )
    return model


def test_a_decoder_generates_with_its_cache_and_has_true_gradients(tmp_path, quickly_compiled):
    original = decoder()
    model = port(original, tmp_path)
    exported, empty = export(model, tmp_path), np.zeros((2, 2, 0, 16), "float32")
    mask = np.array([[1, 1, 1, 1], [1, 1, 0, 0]])
    feed = {"input_ids": mask * [3, 1, 4, 1], "attention_mask": mask}
    feed |= {"past_key": empty, "past_value": empty}
    for _ in range(3):
        expected = run_onnxruntime(original, feed)
        assert_same_outputs(ours := model(feed), expected)
        assert_same_outputs(run_onnxruntime(exported, feed), expected)
        feed = {
            "input_ids": np.argmax(ours["logits"][:, -1:], -1),
            "attention_mask": np.pad(feed["attention_mask"], [(0, 0), (0, 1)], constant_values=1),
            "past_key": ours["present_key"],
            "past_value": ours["present_value"],
        }
    assert sorted(model.params) == ["embedding", "gain", "head", "projection"]
    assert eshkol_port.verify(model, inputs=feed, gradients=True).passed
