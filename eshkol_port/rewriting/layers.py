"""Linear layers and convolutions with their biases, on tensors of their natural rank."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.ops.attention import attention
from eshkol_lang.ops.structure import pad_pairs
from eshkol_lang.tensors import dtypes, rules, sizes
from eshkol_lang.tensors.abstract import Abstract
from eshkol_lang.tensors.sizes import Shape
from eshkol_port.rewriting.broadcasts import ELEMENTWISE, is_all, narrowed
from eshkol_port.rewriting.engine import Rewriter, rewrites, rewrites_matches
from eshkol_port.rewriting.masks import is_scores
from eshkol_port.rewriting.patterns import Made, Match, Named
from eshkol_port.rewriting.views import RESHAPES, VIEWS

x, weight, bias = map(Named, ("x", "weight", "bias"))
_DEEPEST = 8


@rewrites(ops.matmul)
def _projection(node: Node, known: Rewriter) -> Abstract | None:
    x, weight = node.operands
    transposed = known.maker(weight, ops.transpose)
    is_stored = (transposed.call["x"] if transposed else weight) in known.weights
    return ops.linear(x, weight) if is_stored and dtypes.is_float(x.dtype) else None


def _as_bias(value: Abstract, y: Abstract, axis: int, known: Rewriter) -> Abstract | None:
    """Return `value` as a vector, if it is stored and varies along that axis of `y` alone."""
    stored = node.call["x"] if (node := known.maker(value, *RESHAPES)) else value
    shape = rules.replaced((1,) * y.ndim, axis % y.ndim, y.shape[axis])
    fits = value.ndim and value.shape == shape[-value.ndim :] and y.shape[axis] in value.shape
    return ops.reshape(value, [y.shape[axis]]) if fits and stored in known.weights else None


@rewrites_matches(Made(ops.linear, x, weight, name="layer") + bias)
def _linear(match: Match, known: Rewriter) -> Abstract | None:
    vector = _as_bias(match["bias"], match["layer"].result, -1, known)
    return vector and ops.linear(match["x"], match["weight"], vector)


@rewrites_matches(
    (Made(ops.conv, x, weight, name="layer") | Made(ops.conv_transpose, x, weight, name="layer"))
    + bias
)
def _convolution(match: Match, known: Rewriter) -> Abstract | None:
    layer = match["layer"]
    vector = _as_bias(match["bias"], layer.result, 1, known)
    return vector and layer.op(**layer.call.arguments | {"bias": vector})


@rewrites(ops.conv, ops.conv_transpose)
def _bias_of_zeros(node: Node, known: Rewriter) -> Abstract | None:
    """PyTorch's exporter gives one to a convolution that has none."""
    bias = node.call["bias"]
    return (
        node.op(**node.call.arguments | {"bias": None}) if bias and is_all(bias, 0, known) else None
    )


@rewrites(ops.pad)
def _padding_of_zeros(node: Node, known: Rewriter) -> Abstract | None:
    value = node.call["value"]
    is_zero = value and value.content is not None and not any(value.content.tobytes())
    return ops.pad(**node.call.arguments | {"value": None}) if is_zero else None


@rewrites(ops.conv)
def _padded_convolution(node: Node, known: Rewriter) -> Abstract | None:
    pad = known.maker(node.call["x"], ops.pad)
    if not pad or node.call["padding"] != 0 or pad.call["value"] or list(pad.sizes):
        return None
    batch, channels, *pairs = pad_pairs(pad.call["widths"], pad.tensors[0].ndim)
    widths: Any = {width for pair in pairs for width in pair}
    if pad.call["mode"] != "constant" or any((*batch, *channels)) or min(widths) < 0:
        return None
    padding = widths.pop() if len(widths) == 1 else pairs
    return ops.conv(**node.call.arguments | {"x": pad.call["x"], "padding": padding})


def _unfolded(y: Abstract, batch: Shape, known: Rewriter, depth: int = 0) -> Abstract:
    """Compute `y` with the axes `batch` in place of its first, in which they were merged."""
    node = known.producers.get(y)
    if node is None or depth > _DEEPEST:
        raise rules.Mismatch("was never reshaped")
    if node.op in VIEWS:
        return ops.reshape(y, [*batch, *y.shape[1:]])
    rules.require(known.is_private(y), "is needed as it is")
    is_row_op = node.op is ops.softmax and node.call["axis"] == -1
    is_batched = node.op in (ops.matmul, attention) and y.ndim == 3
    is_layer = node.op is ops.linear and node.call["x"].ndim == y.ndim
    rules.require(is_layer or is_row_op or is_batched or node.op in ELEMENTWISE, "mixes rows")

    def operand(x: Abstract) -> Abstract:
        if (is_layer and x is not node.call["x"]) or (is_batched and x.ndim == 2):
            return x
        if node.op in ELEMENTWISE and narrowed(x, known).ndim < y.ndim:
            return narrowed(x, known)
        rules.require((x.ndim, x.shape[:1]) == (y.ndim, y.shape[:1]), "is broadcast")
        return _unfolded(x, batch, known, depth + 1)

    return node.op(**node.call.map_tensors(lambda _, x: operand(x)).arguments)


@rewrites(ops.reshape, ops.unsqueeze)
def _at_full_rank(node: Node, known: Rewriter) -> Abstract | None:
    """Exporters merge the leading axes for Gemm and for batched products, and part them after."""
    y, shape = node.call["x"], node.tensors[0].shape
    batch = shape[: len(shape) - y.ndim + 1]
    is_parting = 1 < y.ndim < len(shape) and y.shape == (sizes.product(batch), *shape[len(batch) :])
    is_layer = known.maker(y, ops.linear, ops.matmul, attention) or is_scores(y, known)
    return _unfolded(y, batch, known) if is_parting and is_layer else None


@rewrites(ops.squeeze, ops.reshape)
def _without_kept_axes(node: Node, known: Rewriter) -> Abstract | None:
    """A global pool and the flattening that follows it are one reduction."""
    pool = known.maker(node.call["x"], ops.mean, ops.sum_, ops.reduce_max)
    if not (pool and pool.call["keepdim"] and known.is_private(node.call["x"])):
        return None
    x = pool.call["x"]
    axes = sorted(rules.axes(pool.call["axis"], x.ndim))
    return pool.op(x, axes[0] if len(axes) == 1 else axes)
