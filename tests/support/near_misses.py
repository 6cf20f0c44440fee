"""Seeded spellings of what the importer recognises, each of which may be subtly something else.

A maker returns the outputs, and the op that must be printed, or None if the graph is a near miss.
"""

import math

import numpy as np

LOWEST = float(np.finfo("float32").min)


class Slips:
    """Gives the right choice, except that in half of the graphs it may give a wrong one."""

    def __init__(self, g):
        self.g, self.rate, self.happened = g, g.pick(0, 0.25), False

    def __call__(self, right, *wrong):
        slips = self.g.chance(self.rate)
        self.happened |= slips
        return self.g.pick(*wrong) if slips else right

    def result(self, y, op, *inner):
        """One of the `inner` values may be an output too."""
        tapped = self([], *([x] for x in inner))
        return [y, *tapped], None if self.happened else op


def gelu(g):
    slip, x = Slips(g), g.linear(g.input("x", "b", 4), 4, 4)
    other = slip(x, g.Neg(x))
    if g.chance():
        root = slip(math.sqrt(2), 1.41, 2.0)
        gate = g.Erf(other / root if g.chance() else other * (1 / root))
    else:
        cubic, slope = slip(0.044715, 0.0447, 0.05), slip(math.sqrt(2 / math.pi), 0.7979, 0.8)
        cube = g.Pow(other, slip(3.0, 2.0)) if g.chance() else other * other * other
        factored = other * slope * (other * other * cubic + 1.0)
        gate = g.Tanh((other + cube * cubic) * slope if g.chance() else factored)
    one, half = slip(1.0, 1.001), slip(0.5, 0.501)
    forms = [x * (gate + one) * half, x * half * (gate + one), x * (gate * half + 0.5 * one)]
    return slip.result(g.pick(*forms, x * (gate + one) / (1 / half)), "gelu", gate)


def norm(g):
    slip, x = Slips(g), g.input("x", "b", 4, 4)
    is_centered, eps = g.chance(), g.pick(1e-5, 1e-12, 0.3)
    mean = g.ReduceMean(x, axes=slip([-1], [1], [1, 2]))
    centered = x - mean if is_centered else x
    square = g.Pow(centered, slip(2.0, 4.0)) if g.chance() else centered * centered
    root = g.Sqrt(g.ReduceMean(square, axes=[slip(g.pick(-1, 2), 1)]) + eps)
    top = slip(centered, g.Abs(x))
    y = top / root if g.chance() else top * g.pick(g.Reciprocal(root), g.Div(1.0, root))
    scaled = y * g.weight(*slip([4], [4, 1], [4, 4]))
    result = scaled + g.weight(4) if is_centered else scaled
    return slip.result(result, "layer-norm x p" if is_centered else "rms-norm x p", root, y, scaled)


def convolution(g):
    slip, x = Slips(g), g.input("x", "b", 3, 3, 3)
    y = g.Conv(x, g.weight(3, 3, 1, 1, name="conv.weight"))
    shape = slip(g.pick([3, 1, 1], [1, 3, 1, 1]), [3], [3, 1], [1, 1, 3, 1, 1])
    bias = g.Reshape(g.weight(3, name="conv.bias"), shape)
    return slip.result(y + bias, "(conv x p.conv)", y)


def padded_convolution(g):
    slip, x = Slips(g), g.input("x", "b", 2, 4, 4)
    widths = g.pick([0, 0, 0, 1, 0, 0, 1, 0], [0, 0, 1, 1] * 2)
    widths = slip(widths, [1, 0, 0, 0] * 2, [0, 0, 1, -1] * 2)
    padded = g.Pad(x, widths, slip(0.0, 1.0), mode=slip("constant", "edge"))
    y = g.Conv(padded, g.weight(2, 2, 2, 2), pads=[slip(0, 1)] * 4, strides=[g.pick(1, 2)] * 2)
    return slip.result(y, "(conv x ", padded)


def flattened_linear(g):
    slip, x = Slips(g), g.input("x", "b", "t", 4)
    rows = g.Reshape(slip(x, g.Transpose(x, perm=[1, 0, 2])), [-1, 4])
    rows = slip(g.Tanh(rows), g.Softmax(rows, axis=0), rows + g.ReduceSum(rows, [0]))
    y = g.Gemm(rows, g.weight(4, 6, name="fc.weight"), g.weight(6, name="fc.bias"))
    b, t = g.size(x, 0), g.size(x, 1)
    shape = g.sizes(*slip([b, t, 6], [t, b, 6], [b, 6, t], [b, t, 2, 3]))
    return slip.result(g.Reshape(y, shape), "(tanh x)])\n      (linear hidden p.fc))", y, rows)


def _turned(g, slip, x, cos, sin):
    def part(*bounds):
        start, stop, step = ([each] for each in bounds)
        return g.Slice(x, start, stop, [-1], step)

    if is_interleaved := g.chance():
        a, b = part(0, 4, 2), part(*slip([1, 4, 2], [2, 4, 1]))
    else:
        a, b = g.Split(x, axis=-1, outputs=2) if g.chance() else (part(0, 2, 1), part(2, 9, 1))
    a, b = slip((a, b), (b, a), (a, a))

    def joined(*halves):
        if not is_interleaved:
            return g.Concat(*halves, axis=-1)
        axis = slip(-1, -2)
        return g.Reshape(g.Concat(*(g.Unsqueeze(h, [axis]) for h in halves), axis=axis), g.Shape(x))

    if g.chance():
        return joined(a * cos - b * sin, slip(b, a) * cos + a * sin)
    wide = [g.Concat(each, slip(each, g.Neg(each)), axis=-1) for each in (cos, sin)]
    return x * wide[0] + joined(slip(g.Neg(b), b), a) * wide[1]


def rotary(g):
    slip, x, angles = Slips(g), g.input("x", "b", 2, "t", 4), g.input("angles", "t", 2)
    return slip.result(_turned(g, slip, x, g.Cos(angles), g.Sin(angles)), "(rotary x", x * 2.0)


def _visible(g, slip, x):
    """Return a padding mask, a causal one or both, spelled with positions as transformers does."""
    b, t, padding = g.size(x, 0), g.size(x, 1), g.Cast(g.input("m", "b", "t", dtype="int64"), to=9)
    rows, columns = (g.Unsqueeze(g.Range(0, t, 1), axes) for axes in ([0, 1, 3], [0, 1, 2]))
    examples = g.Unsqueeze(g.Range(0, b, 1), [1, 2, 3])
    at = slip(columns, t - 1 - columns, columns * 0) + examples * slip(t, 0)
    kept = g.pick(g.Gather(g.Reshape(padding, [-1]), at), g.Unsqueeze(padding, [1, 2]))
    causal = slip(g.LessOrEqual, g.Less, g.GreaterOrEqual)(columns, rows + slip(0, 1, -1))
    return g.pick(kept, causal, g.And(causal, kept))


def attention(g):
    slip, x, shared = Slips(g), g.input("x", "b", "t", 8), g.pick(4, 2)

    def heads(count, order=(0, 2, 1, 3)):
        y = g.Reshape(g.linear(x, 8, 2 * count), [0, 0, count, 2])
        return g.Transpose(y, perm=order)

    def for_each_head(y):
        if shared == 4:
            return y
        return g.Reshape(g.Expand(g.Unsqueeze(y, [slip(2, 1)]), [1, 2, 2, 1, 1]), [0, 4, -1, 2])

    queries, keys, values = heads(4), for_each_head(heads(shared)), for_each_head(heads(shared))
    keys, scale = g.Transpose(keys, perm=[0, 1, 3, 2]), g.pick(2**-0.5, 0.7, 1.0)
    products = queries @ keys
    scores = g.pick(
        products * scale, products / (1 / scale), queries * scale**0.5 @ (keys * scale**0.5)
    )
    scores = g.Tanh(scores / 2.0) * slip(2.0, 3.0) if g.chance(0.2) else scores
    fill = g.pick(LOWEST, -math.inf, -30.0, -2.0)
    for _ in range(count := g.pick(0, 1, 1, 2)):
        kept = _visible(g, slip, x)
        bias = g.Where(kept, slip(0.0, 1.0), fill)
        choices = [scores + bias, g.Where(kept, scores, fill), g.Where(g.Not(kept), fill, scores)]
        slip.happened |= (
            count == 2 and fill > LOWEST
        )  # Several fills that leave a trace are no one mask.
        scores = g.pick(*choices, scores + g.weight(4, 1, 1))
    shares = g.Softmax(scores, axis=slip(-1, 2))
    if fill == -math.inf or count == 2 or g.chance():  # Else a query without keys gives NaN.
        shares = g.Where(g.IsNaN(shares), slip(0.0, 1.0), shares)
    mixed = g.Transpose(shares @ values, perm=slip([0, 2, 1, 3], [0, 2, 3, 1]))
    return slip.result(g.Reshape(mixed, [0, 0, 8]), "(merge-heads", shares, scores)


def attention_by_einsum(g):
    slip, x = Slips(g), g.input("x", "b", "t", 8)
    batch = g.pick("b", "...")

    def heads(row, may_share=True):
        if may_share and is_shared:
            return g.linear(x, 8, 4), f"{batch}{row}d"
        y = g.Reshape(g.linear(x, 8, 8), [0, 0, 2, 4])
        moved = g.Transpose(y, perm=[0, 2, 1, 3])
        return g.pick((y, f"{batch}{row}hd"), (moved, f"{batch}h{row}d"))

    def einsum(operands, result):
        tensors, terms = zip(*g.random.sample(operands, 2), strict=True)
        return g.Einsum(*tensors, equation=f"{','.join(terms)} -> {batch}{result}")

    is_shared = g.chance(0.3)
    scores = einsum([heads("q", may_share=False), heads("k")], slip("hqk", "hkq")) * 0.5
    shares = g.Softmax(scores + g.weight(2, 1, 1) if g.chance() else scores, axis=slip(-1, 2))
    operands = [(shares, batch + slip("hqk", "hkq")), heads("k")]
    mixed = einsum(operands, slip(g.pick("qhd", "hqd"), "khd"))
    return slip.result(mixed, "(attention", shares, scores)


def attention_on_merged_heads(g):
    """The scores are made with batch and heads as one axis, and are parted for the mask."""
    slip, x = Slips(g), g.input("x", "b", "t", 8)
    b, t = g.size(x, 0), g.size(x, 1)
    q, k, v = (
        g.Transpose(g.Reshape(g.linear(x, 8, 8), [0, 0, 2, 4]), perm=[0, 2, 1, 3]) for _ in range(3)
    )
    rows, columns = (g.Reshape(y, g.sizes(b * 2, t, 4)) for y in (q, k))
    slopes = g.Reshape(g.input("slopes", "b", 2, "t"), g.sizes(b * 2, 1, t))
    scores = rows @ g.Transpose(columns, perm=[0, 2, 1]) * 0.5 + slopes
    parted = g.Reshape(scores, g.sizes(b, 2, t, t))
    shares = g.Softmax(parted + g.weight(2, 1, 1), axis=slip(-1, 2))
    return slip.result(shares @ v, "(attention", shares, scores)


def views(g):
    """Any chain of reshapes and permutations. Its shape is a list of lists of factors."""
    axes = [["b"], ["t"], [2, 3]] if g.chance() else [["b"], [2], ["t"], [3]]
    x = y = g.input("x", *(axis[0] if len(axis) == 1 else 6 for axis in axes))
    known = {"b": g.size(x, 0), "t": g.size(x, len(axes) - 2)}
    for _ in range(g.pick(2, 3, 4, 5)):
        if g.chance():
            order = g.random.sample(range(len(axes)), len(axes))
            y, axes = g.Transpose(y, perm=order), [axes[i] for i in order]
            continue
        factors = [factor for axis in axes for factor in axis]
        if g.chance(0.2):
            g.random.shuffle(factors)
        cuts = sorted(g.random.choices(range(len(factors) + 1), k=g.pick(1, 2, 3)))
        axes = [factors[a:b] for a, b in zip([0, *cuts], [*cuts, len(factors)], strict=True)]
        shape = [g.ReduceProd(g.sizes(1, *(known.get(f, f) for f in axis))) for axis in axes]
        y = g.Reshape(y, g.Concat(*shape, axis=0))
    return [g.Softmax(y)], None


def positions(g):
    """Any comparison of sums of positions, and any indexing by them."""
    x = g.input("x", "b", "t")
    b, t = g.size(x, 0), g.size(x, 1)

    def counted(size):
        counts = g.Unsqueeze(g.Range(0, size, 1), g.pick([0, 1], [0, 2], [1, 2]))
        return g.pick(counts, counts, (size - 1) - counts, g.Div(counts, 2), counts * 0)

    def term():
        return counted(t) * g.pick(1, 1, 1, -1, 2) + g.pick(0, 0, 1, -1, t, b)

    test = g.pick(g.Less, g.LessOrEqual, g.Greater, g.GreaterOrEqual, g.Equal)
    rows = g.Unsqueeze(g.Range(0, b, 1), [1, 2, 3])
    columns = g.Unsqueeze(counted(t), [0])
    at = [g.Unsqueeze(g.Expand(each, g.Shape(rows + columns)), [-1]) for each in (rows, columns)]
    first, count = g.pick(0, 0, 1), g.pick(t, t - 1, 2)
    table = g.Slice(g.Range(0, 9, 1), [first], g.sizes(count))
    return [
        test(term(), g.pick(term(), 0, t)),
        g.Gather(g.Reshape(x, g.pick([-1], [-1, 1])), rows * g.pick(t, t, 0) + columns),
        g.GatherND(x, g.Concat(*at, axis=-1)),
        g.Gather(g.weight(9, 2), table),
    ], None


def broadcasts(g):
    """Any arithmetic on tensors that were expanded, filled or cast."""
    x = g.input("x", "b", "t")
    values = [x, g.input("row", "t"), g.input("column", "b", 1)]
    for _ in range(6):
        a, b, shape = g.pick(*values), g.pick(*values), g.Shape(g.pick(*values))
        is_positive, filled = g.Greater(b, 0.0), g.Expand(g.pick(0.0, 1.0, [2.5]), shape)
        always = g.Expand(g.pick(True, False), shape)
        values.append(
            g.pick(
                *(g.Expand(a, shape), g.Unsqueeze(a, [0]), a + filled, a * b, g.CumSum(filled, 0)),
                g.Where(g.pick(g.And, g.Or)(g.Not(is_positive), always), a, filled),
                g.Cast(g.Cast(a * 300.0, to=g.pick(6, 7, 9, 10, 11)), to=1),
            )
        )
    return values[-2:], None


def gates(g):
    """Parts of two tensors, in orders that may differ or repeat one, and then stacked."""
    axis, usual = g.pick(0, 0, 1, -1), g.pick([0, 3, 1, 2], [1, 0, 2, 3])

    def reordered(x):
        order = g.pick(usual, usual, usual, [3, 2, 1, 0], [0, 0, 1, 2])
        parts = [g.Slice(x, [2 * n], [2 * n + 2], [axis]) for n in order]
        return g.Unsqueeze(g.Concat(*parts, axis=axis), [0])

    rows = [reordered(g.input(name, 8, 8)) for name in "xy"]
    return [g.Concat(*rows, axis=g.pick(0, 0, 0, 1))], None


MAKERS = [
    gates,
    gelu,
    norm,
    convolution,
    padded_convolution,
    flattened_linear,
    rotary,
    attention,
    attention_by_einsum,
    attention_on_merged_heads,
    views,
    positions,
    broadcasts,
]
