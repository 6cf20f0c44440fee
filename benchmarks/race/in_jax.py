"""The models as one writes them by hand in JAX, with optax's Adam and donated buffers."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from race.workloads import HEADS, LEARNING_RATE, Report, Workload

_MARGIN = 2.0**-12


def _layers(p: Any) -> list[Any]:
    return [p[str(n)] for n in range(len(p))]


def _linear(x: Array, p: Any) -> Array:
    return x @ p["weight"] + p["bias"]


def _norm(x: Array, weight: Array, bias: Array, eps: float = 1e-5) -> Array:
    centered = x - x.mean(-1, keepdims=True)
    return centered * lax.rsqrt((centered**2).mean(-1, keepdims=True) + eps) * weight + bias


def _scaled_dot(query: Array, key: Array) -> Array:
    return query @ key.mT / key.shape[-1] ** 0.5


def _attend(qkv: Any, heads: int, mask: Array, score: Callable = _scaled_dot) -> Array:
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in qkv)
    shares = jax.nn.softmax(jnp.where(mask, score(query, key), jnp.finfo("float32").min))
    return (shares @ value).swapaxes(1, 2).reshape(qkv[0].shape)


def minilm(p: Any, heads: int, input_ids: Any, attention_mask: Any, token_type_ids: Any) -> Array:
    tables, mask = p["embeddings"], attention_mask[:, None, None] != 0
    x = tables["word_embeddings"]["weight"][input_ids]
    x += tables["token_type_embeddings"]["weight"][token_type_ids]
    x += tables["position_embeddings"]["weight"][: x.shape[1]]
    x = _norm(x, **tables["LayerNorm"], eps=1e-12)
    for layer in _layers(p["encoder"]["layer"]):
        own, after = layer["attention"]["self"], layer["attention"]["output"]
        attended = _attend([_linear(x, own[n]) for n in ("query", "key", "value")], heads, mask)
        x = _norm(x + _linear(attended, after["dense"]), **after["LayerNorm"], eps=1e-12)
        hidden = _gelu(_linear(x, layer["intermediate"]["dense"]))
        x += _linear(hidden, layer["output"]["dense"])
        x = _norm(x, **layer["output"]["LayerNorm"], eps=1e-12)
    return x


def _gelu(x: Array) -> Array:
    """`jax.nn.gelu` uses `erfc`, which is slower."""
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


def distilgpt2(p: Any, heads: int, input_ids: Any, attention_mask: Any) -> Array:
    body, table, length = p["transformer"], p["lm_head"]["weight"], input_ids.shape[1]
    mask = (attention_mask[:, None, None] != 0) & jnp.tri(length, dtype=bool)
    x = table[input_ids] + body["wpe"]["weight"][:length]
    for layer in _layers(body["h"]):
        qkv = jnp.split(_linear(_norm(x, **layer["ln_1"]), layer["attn"]["c_attn"]), 3, -1)
        x += _linear(_attend(qkv, heads, mask), layer["attn"]["c_proj"])
        hidden = jax.nn.gelu(_linear(_norm(x, **layer["ln_2"]), layer["mlp"]["c_fc"]))
        x += _linear(hidden, layer["mlp"]["c_proj"])
    return _norm(x, **body["ln_f"]) @ table.T


def _conv(x: Array, p: Any, stride: int = 1) -> Array:
    weight, bias = p["convolution"]["weight"], p["convolution"]["bias"]
    padding, layout = [(len(weight) // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, weight, (stride,) * 2, padding, None, None, layout) + bias


def resnet(p: Any, _: None, pixel_values: Any) -> Array:
    x = _conv(pixel_values.transpose(0, 2, 3, 1), p["resnet"]["embedder"]["embedder"], 2)
    padding = (0, 0), (1, 1), (1, 1), (0, 0)
    x = lax.reduce_window(jax.nn.relu(x), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for number, stage in enumerate(_layers(p["resnet"]["encoder"]["stages"])):
        for block in _layers(stage["layers"]):
            stride = 2 if number and "shortcut" in block else 1
            first, second, third = _layers(block["layer"])
            hidden = jax.nn.relu(_conv(jax.nn.relu(_conv(x, first)), second, stride))
            x = _conv(x, block["shortcut"], stride) if "shortcut" in block else x
            x = jax.nn.relu(x + _conv(hidden, third))
    return _linear(x.mean((1, 2)), p["classifier"]["1"])


def _nearness(query: Array, key: Array) -> Array:
    """The textbook's distance, from one matrix product. It loses digits for near points."""

    def inside(x: Array) -> tuple[Array, Array, Array]:
        square = (x * x).sum(-1, keepdims=True)
        kept = jnp.minimum(square, (1 - _MARGIN) ** 2)
        return x * jnp.sqrt(kept / square), kept, 1 - kept

    (q, q_square, q_room), (k, k_square, k_room) = inside(query), inside(key)
    z = 2 * jnp.maximum(q_square + k_square.mT - 2 * q @ k.mT, 1e-12) / (q_room * k_room.mT)
    return -jnp.log(1 + z + jnp.sqrt(z * (z + 2)))


def qllm(p: Any, heads: int, input_ids: Any) -> Array:
    x, mask = p["embedding_weights"][input_ids], jnp.tri(input_ids.shape[1], dtype=bool)
    for block in _layers(p["blocks"]):
        own, forward = block["attention"], block["feedforward"]
        normed = _norm(x, block["attn_norm_gamma"], block["attn_norm_beta"])
        qkv = [normed @ own[f"{name}_weights"] for name in ("query", "key", "value")]
        x += _attend(qkv, heads, mask, _nearness) @ own["output_weights"]
        normed = _norm(x, block["ff_norm_gamma"], block["ff_norm_beta"])
        hidden = _gelu(normed @ forward["up_weights"] + forward["up_bias"])
        x += hidden @ forward["down_weights"] + forward["down_bias"]
    return _norm(x, p["final_norm_gamma"], p["final_norm_beta"]) @ p["output_weights"]


_MODELS: dict[str, Any] = {"minilm": minilm, "distilgpt2": distilgpt2, "resnet-50": resnet}
_labelled = optax.softmax_cross_entropy_with_integer_labels
_LOSSES = {
    "mse": lambda output, target: (output - target) ** 2,
    "cross-entropy": _labelled,
    "next-token": lambda logits, ids: _labelled(logits[:, :-1], ids[:, 1:]),
}


def _model(workload: Workload) -> tuple[Callable[[Any, Any], Array], Any]:
    jax.config.update("jax_platforms", workload.device)
    params: dict[str, Any] = {}
    for path, array in workload.weights().items():
        *owners, name = path.split(".")
        owner = params
        for each in owners:
            owner = owner.setdefault(each, {})
        owner[name] = jnp.asarray(array.transpose(2, 3, 1, 0) if array.ndim == 4 else array)
    function = _MODELS.get(workload.model, qllm)
    return lambda p, inputs: function(p, HEADS.get(workload.model), **inputs), params


def forward(workload: Workload, report: Report) -> None:
    (model, params), (inputs, _) = _model(workload), workload.batches()[0]
    compiled = jax.jit(model)
    while True:
        report(np.asarray(compiled(params, inputs)))


def train(workload: Workload, report: Report) -> None:
    (model, params), adam = _model(workload), optax.adam(LEARNING_RATE)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params: Any, state: Any, inputs: Any, target: Array) -> Any:
        loss, gradients = jax.value_and_grad(
            lambda p: _LOSSES[workload.loss](model(p, inputs), target).mean()
        )(params)
        updates, state = adam.update(gradients, state)
        return optax.apply_updates(params, updates), state, loss

    state = jax.jit(adam.init)(params)
    for batch in itertools.cycle(workload.batches()):
        params, state, loss = step(params, state, *batch)
        report(float(loss))
