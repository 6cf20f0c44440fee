"""Layer and RMS norm, where an exporter spelled them out."""

from __future__ import annotations

from typing import Any

from eshkol_lang import ops
from eshkol_lang.graph.graph import Node
from eshkol_lang.tensors import dtypes, rules
from eshkol_lang.tensors.abstract import Abstract
from eshkol_port.rewriting.engine import Rewriter, rewrites_matches
from eshkol_port.rewriting.patterns import Made, Match, Named, Pattern, scalar

x, weight, bias, eps = map(Named, ("x", "weight", "bias", "eps"))


def _mean_square(value: Pattern) -> Pattern:
    return Made(ops.mean, value**2 | value * value | Made(ops.square, value), name="spread")


def _inverse_root(spread: Pattern) -> Pattern:
    padded = spread + eps
    return 1 / Made(ops.sqrt, padded) | Made(ops.rsqrt, padded) | padded**-0.5


def _over_root(value: Pattern, spread: Pattern) -> Pattern:
    padded = spread + eps
    return value / (Made(ops.sqrt, padded) | padded**0.5) | value * _inverse_root(spread)


def _settings(match: Match) -> dict[str, Any] | None:
    """Return a norm's settings, if its means keep the same axes and eps is a number."""
    rank, epsilon = match["x"].ndim, scalar(match["eps"])
    calls = [match[name].call for name in ("mean", "spread") if name in match.names]
    axes, *others = {tuple(sorted(rules.axes(call["axis"], rank))) for call in calls}
    if others or not axes or epsilon is None or not all(call["keepdim"] for call in calls):
        return None
    axes = tuple(axis - rank for axis in axes) if axes[-1] == rank - 1 else axes
    return {"eps": epsilon, "axis": axes if axes[1:] else axes[0]}


_mean = Made(ops.mean, x, name="mean")
_variance = _mean_square(x - _mean)


@rewrites_matches(_over_root(x - _mean, _variance))
def _layer_norm(match: Match, known: Rewriter) -> Abstract | None:
    return ops.layer_norm(match["x"], **settings) if (settings := _settings(match)) else None


_factor = _inverse_root(_variance) * weight


@rewrites_matches(x * _factor + (bias - _mean * _factor))
def _layer_norm_of_tensorflow(match: Match, known: Rewriter) -> Abstract | None:
    y = _layer_norm(match, known)
    return y and ops.add(ops.multiply(y, match["weight"]), match["bias"])


@rewrites_matches(_over_root(x, _mean_square(x)))
def _rms_norm(match: Match, known: Rewriter) -> Abstract | None:
    return ops.rms_norm(match["x"], **settings) if (settings := _settings(match)) else None


def _norm(*operands: Pattern) -> Pattern:
    return Made(ops.layer_norm, *operands, name="norm") | Made(ops.rms_norm, *operands, name="norm")


@rewrites_matches(Made(ops.cast, _norm(Named("wide")), name="back"))
def _in_its_own_precision(match: Match, known: Rewriter) -> Abstract | None:
    """A norm takes its statistics in float32 anyway."""
    norm, widening = match["norm"], known.maker(match["wide"], ops.cast)
    narrow = widening.call["x"] if widening else None
    if narrow and dtypes.is_float(narrow.dtype) and match["back"].call["dtype"] == narrow.dtype:
        is_usual = match["wide"].dtype == dtypes.accumulator(narrow.dtype)
        return norm.op(**norm.call.arguments | {"x": narrow}) if is_usual else None
    return None


def _with(norm: Node, name: str, value: Abstract, known: Rewriter) -> Abstract | None:
    x = norm.call["x"]
    count = len(axes := rules.axes(norm.call["axis"], x.ndim))
    fits = (
        min(axes) == x.ndim - count and value in known.weights and value.shape == x.shape[-count:]
    )
    is_free = norm.call[name] is None and norm.call.arguments.get("bias") is None
    return norm.op(**norm.call.arguments | {name: value}) if fits and is_free else None


@rewrites_matches(_norm(x) * weight)
def _scaled(match: Match, known: Rewriter) -> Abstract | None:
    return _with(match["norm"], "weight", match["weight"], known)


@rewrites_matches(Made(ops.layer_norm, x, weight, name="norm") + bias)
def _shifted(match: Match, known: Rewriter) -> Abstract | None:
    return _with(match["norm"], "bias", match["bias"], known)
