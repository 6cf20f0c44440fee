"""Small Flax models, each with a way to draw its inputs at any sizes."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from support.optional import flax_nnx

nnx = flax_nnx()


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def tokens(*shape):
    return np.random.default_rng(0).integers(0, 20, shape).astype("int32")


def shaken(tree):
    """New modules are full of ones and zeros, which would hide a weight in the wrong place."""
    random = np.random.default_rng(1)

    def shake(x):
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        return x + random.uniform(0, 0.2, x.shape).astype(x.dtype) if is_float else x

    return jax.tree.map(shake, tree)


class Mlp(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.out = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 3, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.out(self.dropout(nnx.relu(self.hidden(x))))


class Cnn(nnx.Module):
    def __init__(self, rngs):
        self.conv1 = nnx.Conv(3, 4, (3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.conv2 = nnx.Conv(4, 6, (3, 3), strides=2, rngs=rngs)
        self.head = nnx.Linear(6, 5, rngs=rngs)

    def __call__(self, image):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv1(image))), (2, 2), (2, 2))
        x = nnx.avg_pool(nnx.silu(self.conv2(x)), (2, 2), (2, 2))
        return nnx.log_softmax(self.head(x.mean((1, 2))))


class Block(nnx.Module):
    def __init__(self, rngs):
        self.norm1, self.norm2 = nnx.LayerNorm(8, rngs=rngs), nnx.RMSNorm(8, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.up, self.down = nnx.Linear(8, 16, rngs=rngs), nnx.Linear(16, 8, rngs=rngs)

    def __call__(self, x, mask):
        x = x + self.attention(self.norm1(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(20, 8, rngs=rngs)
        self.positions = nnx.Param(jnp.zeros((32, 8)))
        self.blocks = nnx.List([Block(rngs) for _ in range(3)])

    def __call__(self, ids):
        x = self.embed(ids) + self.positions[: ids.shape[1]]
        mask = nnx.make_causal_mask(ids)
        for block in self.blocks:
            x = block(x, mask)
        return {"logits": self.embed.attend(x)}


class Recurrent(nnx.Module):
    def __init__(self, rngs):
        self.rnn = nnx.RNN(nnx.LSTMCell(6, 4, rngs=rngs))
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        return self.head(self.rnn(x)[:, -1])


class LinenCnn(linen.Module):
    @linen.compact
    def __call__(self, image):
        x = linen.Conv(4, (3, 3), use_bias=False)(image)
        x = linen.relu(linen.BatchNorm(use_running_average=True)(x))
        x = linen.avg_pool(x, (2, 2), (2, 2))
        return linen.softmax(linen.Dense(3)(x.reshape(x.shape[0], -1)))


class LinenLayer(linen.Module):
    @linen.compact
    def __call__(self, x, mask):
        x = linen.LayerNorm()(x + linen.MultiHeadDotProductAttention(2)(x, mask=mask))
        hidden = linen.gelu(linen.Dense(16)(x), approximate=False)
        return linen.LayerNorm()(x + linen.Dense(8)(hidden))


class LinenEncoder(linen.Module):
    @linen.compact
    def __call__(self, ids, mask):
        x = linen.Embed(20, 8)(ids) + linen.Embed(32, 8)(jnp.arange(ids.shape[1]))
        for _ in range(3):
            x = LinenLayer()(x, mask[:, None, None, :] > 0)
        return x


class LinenGru(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.RNN(linen.GRUCell(4))(x)


def nnx_model(kind):
    module = kind(nnx.Rngs(0))
    nnx.update(module, shaken(nnx.state(module)))
    return module


def linen_model(kind, inputs):
    return kind(), shaken(jax.jit(kind().init)(jax.random.key(0), **inputs))


def _padded(batch, length):
    return {"ids": tokens(batch, length), "mask": (tokens(batch, length) > 4).astype("int32")}


INPUTS = {
    Mlp: lambda batch, _: {"x": floats(batch, 6)},
    Cnn: lambda batch, _: {"image": floats(batch, 16, 16, 3)},
    Transformer: lambda batch, length: {"ids": tokens(batch, length)},
    Recurrent: lambda batch, length: {"x": floats(batch, length, 6)},
    LinenCnn: lambda batch, _: {"image": floats(batch, 8, 8, 3)},
    LinenEncoder: _padded,
    LinenGru: lambda batch, length: {"x": floats(batch, length, 6)},
}


def build(kind):
    is_nnx = issubclass(kind, nnx.Module)
    return nnx_model(kind) if is_nnx else linen_model(kind, INPUTS[kind](2, 5))
