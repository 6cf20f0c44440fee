"""The qLLM transformer of docs/qllm.md in Flax NNX: an oracle that shares no code with the port."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

_NORM_EPSILON = 1e-5
_SPLINE_DEGREE = 3
_TRUE_MARGINS = {"float32": 2.0**-12, "float64": 2.0**-40}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "swish": jax.nn.silu,
}


def _square_norm(x: Array) -> Array:
    return jnp.sum(x * x, axis=-1, keepdims=True)


def _acosh1p(z: Array) -> Array:
    """Return acosh(1 + z) without rounding 1 + z. The slope at 0 is 0."""
    zero = z == 0
    return jnp.where(zero, 0, 2 * jnp.arcsinh(jnp.sqrt(jnp.where(zero, 1, z) / 2)))


def _layer_norm(x: Array, gamma: nnx.Param, beta: nnx.Param) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = _square_norm(centred) / x.shape[-1]
    return gamma[...] * centred / jnp.sqrt(variance + _NORM_EPSILON) + beta[...]


def _b_splines(x: Array, grid: int) -> Array:
    """Return the `[... grid+3]` cubic B-splines at `x`, by the Cox-de Boor recursion."""
    knots = jnp.arange(-_SPLINE_DEGREE, grid + _SPLINE_DEGREE + 1, dtype=x.dtype) * 2 / grid - 1
    x = x[..., None]
    basis = ((knots[:-1] <= x) & (x < knots[1:])).astype(x.dtype)
    for degree in range(1, _SPLINE_DEGREE + 1):
        ramp = (x - knots[:-degree]) / (knots[degree:] - knots[:-degree])
        basis = ramp[..., :-1] * basis[..., :-1] + (1 - ramp[..., 1:]) * basis[..., 1:]
    return basis


def _adopt(module: nnx.Module, weights: Mapping[str, Any], scope: str) -> None:
    """Make each weight named `scope.NAME` the module's parameter `NAME`."""
    for path, value in weights.items():
        owner, _, name = path.rpartition(".")
        if owner == scope:
            setattr(module, name, nnx.Param(jnp.asarray(value)))


class Attention(nnx.Module):
    """Multi-head self-attention over `[batch seq dim]`."""

    query_weights: nnx.Param
    key_weights: nnx.Param
    value_weights: nnx.Param
    output_weights: nnx.Param
    score_weights: nnx.Param

    def __init__(
        self, options: Mapping[str, Any], weights: Mapping[str, Any], scope: str, faithful: bool
    ) -> None:
        _adopt(self, weights, scope)
        self.faithful = faithful
        self.num_heads = options["num_heads"]
        self.scoring = options["scoring"]
        self.additive_weights = options["additive_weights"]
        self.causal = options["causal"]
        self.window = options["window"] if options["type"] == "sparse" else None
        self.radius = 1 / math.sqrt(-options["curvature"])
        in_ball = options["type"] == "geometric" or self.scoring == "geodesic"
        self.projected = in_ball and not options["unprojected"]

    def __call__(self, x: Array) -> Array:
        batch, seq, dim = x.shape
        q, k, v = (
            (x @ matrix[...]).reshape(batch, seq, self.num_heads, dim // self.num_heads)
            for matrix in (self.query_weights, self.key_weights, self.value_weights)
        )
        score = {
            "dot_product": self._dot_product,
            "additive": self._additive,
            "geodesic": self._faithful_geodesic if self.faithful else self._true_geodesic,
        }[self.scoring]
        # A scorer broadcasts over [batch query key head width], and leaves a width of 1.
        scores = score(q[:, :, None], k[:, None])[..., 0]
        lag = jnp.arange(seq)[:, None] - jnp.arange(seq)
        visible = jnp.abs(lag) < (seq if self.window is None else self.window)
        if self.causal:
            visible &= lag >= 0
        shares = jax.nn.softmax(jnp.where(visible[..., None], scores, -jnp.inf), axis=2)
        return jnp.einsum("bqkh,bkhw->bqhw", shares, v).reshape(x.shape) @ self.output_weights[...]

    def _project(self, x: Array) -> Array:
        if not self.projected:
            return x
        if self.faithful:
            width = x.shape[-1]
            extra = 0.02 * (width >= 100) + 0.05 * (width >= 1000)
            margin = 0.01 + 0.005 * math.sqrt(width) + extra
        else:
            margin = _TRUE_MARGINS[x.dtype.name]
        limit = self.radius * (1 - margin)
        square = _square_norm(x)
        inside = square < limit**2
        return jnp.where(inside, x, x / jnp.sqrt(jnp.where(inside, 1, square)) * limit)

    def _square_chord(self, q: Array, k: Array) -> Array:
        # XLA may round the projections of equal points differently, which would give them a slope.
        equal = jnp.all(q == k, axis=-1, keepdims=True)
        return jnp.where(equal, 0, _square_norm(self._project(q) - self._project(k)))

    def _dot_product(self, q: Array, k: Array) -> Array:
        size = q.shape[-1] * (self.num_heads if self.faithful else 1)
        return jnp.vecdot(self._project(q), self._project(k))[..., None] / math.sqrt(size)

    def _additive(self, q: Array, k: Array) -> Array:
        terms = jnp.tanh(self._project(q) + self._project(k))
        if self.additive_weights:
            terms *= self.score_weights[...].reshape(self.num_heads, -1)
        return terms.sum(axis=-1, keepdims=True)

    def _faithful_geodesic(self, q: Array, k: Array) -> Array:
        """Return the C's score: damped, doubled, and measured in the unit ball at any curvature."""
        width = q.shape[-1]
        margin = 1e-6 + 1e-8 * math.sqrt(width)
        q_gap, k_gap = (
            1 - jnp.minimum(_square_norm(self._project(x)), (1 - margin) ** 2) for x in (q, k)
        )
        z = 2 * self._square_chord(q, k) / jnp.maximum(q_gap * k_gap, margin)
        return -2 * self.radius * _acosh1p(z / (1 + 0.001 * math.log(width)))

    def _true_geodesic(self, q: Array, k: Array) -> Array:
        """Return minus the distance. Points past the margin, projected or not, have its gap."""
        margin = _TRUE_MARGINS[q.dtype.name]
        # Taken after the projection, a gap would be a difference of nearly equal numbers.
        q_gap, k_gap = (
            jnp.maximum(1 - _square_norm(x / self.radius), margin * (2 - margin)) for x in (q, k)
        )
        z = 2 * self._square_chord(q, k) / (self.radius**2 * q_gap * k_gap)
        return -self.radius * _acosh1p(z)


class FeedForward(nnx.Module):
    """The standard, gated or KAN network, applied at each position."""

    def __init__(self, options: Mapping[str, Any], weights: Mapping[str, Any], scope: str) -> None:
        _adopt(self, weights, scope)
        self.ff_type = options["ff_type"]
        self.activation = options["activation"]
        self.ff_bias = options["ff_bias"]
        self.kan_grid = options["kan_grid"]

    def __call__(self, x: Array) -> Array:
        f = _ACTIVATIONS[self.activation]
        if self.ff_type == "kan":
            return self._kan("down", self._kan("up", x))
        up = self._linear("up", x)
        hidden = f(self._linear("gate", x)) * up if self.ff_type == "gated" else f(up)
        return self._linear("down", hidden)

    def _linear(self, layer: str, x: Array) -> Array:
        y = x @ getattr(self, f"{layer}_weights")[...]
        return y + getattr(self, f"{layer}_bias")[...] if self.ff_bias else y

    def _kan(self, layer: str, x: Array) -> Array:
        base = _ACTIVATIONS[self.activation](x) @ getattr(self, f"{layer}_weights")[...]
        splines = getattr(self, f"{layer}_splines")[...]
        return base + jnp.tensordot(_b_splines(x, self.kan_grid), splines, axes=2)


class Block(nnx.Module):
    """Attention and then feed-forward, each with a residual and a layer norm."""

    attn_norm_gamma: nnx.Param
    attn_norm_beta: nnx.Param
    ff_norm_gamma: nnx.Param
    ff_norm_beta: nnx.Param

    def __init__(
        self, options: Mapping[str, Any], weights: Mapping[str, Any], scope: str, faithful: bool
    ) -> None:
        _adopt(self, weights, scope)
        self.pre_norm = options["pre_norm"]
        self.attention = Attention(options, weights, f"{scope}.attention", faithful)
        self.feedforward = FeedForward(options, weights, f"{scope}.feedforward")

    def __call__(self, x: Array) -> Array:
        for layer, gamma, beta in (
            (self.attention, self.attn_norm_gamma, self.attn_norm_beta),
            (self.feedforward, self.ff_norm_gamma, self.ff_norm_beta),
        ):
            if self.pre_norm:
                x = x + layer(_layer_norm(x, gamma, beta))
            else:
                x = _layer_norm(x + layer(x), gamma, beta)
        return x


class Qllm(nnx.Module):
    """The whole model, without dropout, in the dtype of its weights.

    `config` is complete and valid. A weight's name is its dotted path in `nnx.state`.
    `faithful=False` scales dot products by the head's width and uses the ball's true distance.
    """

    embedding_weights: nnx.Param
    position_weights: nnx.Param
    output_weights: nnx.Param
    final_norm_gamma: nnx.Param
    final_norm_beta: nnx.Param

    def __init__(
        self, config: Mapping[str, Any], weights: Mapping[str, Any], *, faithful: bool = True
    ) -> None:
        _adopt(self, weights, "")
        self.positional_encoding = config["positional_encoding"]
        self.final_norm = config["final_norm"]
        self.tied_output = config["tied_output"]
        self.blocks = nnx.List(
            Block(options, weights, f"blocks.{n}", faithful)
            for n, options in enumerate(config["blocks"])
        )

    def __call__(self, input_ids: jax.typing.ArrayLike) -> Array:
        """Return the `[batch seq vocab]` logits of the `[batch seq]` tokens."""
        x = jnp.take(self.embedding_weights[...], input_ids, axis=0)
        _, seq, dim = x.shape
        if self.positional_encoding == "learned":
            x += self.position_weights[:seq]
        elif self.positional_encoding == "sinusoidal":
            i = jnp.arange(dim, dtype=x.dtype)
            angles = jnp.arange(seq, dtype=x.dtype)[:, None] / 10000 ** ((i - i % 2) / dim)
            x += jnp.where(i % 2 == 0, jnp.sin(angles), jnp.cos(angles))
        for block in self.blocks:
            x = block(x)
        if self.final_norm:
            x = _layer_norm(x, self.final_norm_gamma, self.final_norm_beta)
        return x @ (self.embedding_weights[...].T if self.tied_output else self.output_weights[...])
