"""Attention as it is arranged for speed. JAX's other implementation stands in for cuDNN."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.ops import fused_attention
from eshkol_lang.ops.attention import attention
from support.models import normal

MASK = np.array([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0]], bool)[:, None, None]


def value_and_gradients(settings):
    arrays = normal(2, 4, 3, 8), normal(2, 2, 5, 8), normal(2, 2, 5, 8, seed=1)
    result, pull = jax.vjp(lambda *given: attention(*given, **settings), *arrays)
    return result, *pull(normal(*result.shape))


@pytest.mark.parametrize("kernel", ["xla", "cudnn"], ids=["taken", "refused"])
@pytest.mark.parametrize(
    "settings",
    [
        {"scale": 0.7},
        {"causal": True, "window": [1, None]},
        {"mask": MASK},
        {"mask": MASK, "causal": True, "fill": -3e38},
        {"lengths": np.array([2, 4])},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_the_fused_call_gives_what_the_spelled_out_one_does(settings, kernel, monkeypatch):
    expected, calls, fused = value_and_gradients(settings), [], jax.nn.dot_product_attention
    monkeypatch.setattr(fused_attention, "KERNEL", kernel)
    monkeypatch.setattr(fused_attention, "is_available", lambda _: True)
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *a, **k: calls.append(k) or fused(*a, **k)
    )
    for ours, theirs in zip(value_and_gradients(settings), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-5)
    assert calls


def test_the_mean_of_huge_values_does_not_overflow():
    keys, values = np.zeros((1, 512, 2), "float32"), np.full((1, 512, 2), 3e38, "float32")
    assert_allclose(attention(keys[:, :1], keys, values), values[:, :1], rtol=1e-5)
