"""Recipes for random nodes. Each gives an operator, its operands, its settings and its outputs."""

import math

import numpy as np

END = 2**63 - 1
RECIPES = []


class Draw:
    """`x` is the name of a recent value, which has `shape` and `rank`."""

    def __init__(self, random, values, opset):
        self.random, self.values, self.opset = random, values, opset
        self.x = self.one_of(*list(values)[-3:])
        self.dtype, self.shape = values[self.x].dtype, values[self.x].shape
        self.rank = len(self.shape)

    def one_of(self, *options):
        return options[self.random.integers(len(options))]

    def integer(self, least, most):
        return int(self.random.integers(least, most + 1))

    def integers(self, least, most, count):
        return [self.integer(least, most) for _ in range(count)]

    def flag(self):
        return self.one_of(None, 0, 1)

    def real(self):
        return self.one_of(None, round(self.random.uniform(0.1, 2), 2))

    def axis(self, spare=0):
        return self.integer(-self.rank - spare if self.opset >= 11 else 0, self.rank - 1 + spare)

    def axes(self, spare=0):
        chosen = self.random.permutation(self.rank + spare)[: spare or self.integer(1, self.rank)]
        back = self.one_of(0, self.rank + spare) if self.opset >= 11 else 0
        return (chosen - back).tolist()

    def array(self, *shape):
        return (self.random.normal(size=shape) * (1 if self.dtype.kind == "f" else 3)).astype(
            self.dtype
        )

    def partner(self):
        shape = [self.one_of(1, size) for size in self.shape[self.integer(0, self.rank) :]]
        return self.one_of(self.one_of(*self.values), self.array(*shape))

    def indices(self, size, *shape):
        return self.random.integers(-size if self.opset >= 11 else 0, size, shape)


def recipe(*op_types):
    def add(make):
        RECIPES.append(lambda d: (op_type := d.one_of(*op_types), *make(d, op_type)))
        return make

    return add


def plain(op_types, operands=lambda d: [], outputs=1, **settings):
    def make(d, _):
        return [d.x, *operands(d)], {name: draw(d) for name, draw in settings.items()}, outputs

    recipe(*op_types.split())(make)


UNARY = "Abs Neg Relu Sigmoid Tanh Exp Sqrt Erf Sin Cos Atan Softplus Softsign Sign Identity Not"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSumExp"

plain(UNARY)
plain("Floor Ceil Round Mish HardSwish Reciprocal Shape Size NonZero")
plain("LeakyRelu Elu Selu Celu ThresholdedRelu HardSigmoid", alpha=Draw.real)
plain("Shrink", bias=Draw.real, lambd=Draw.real)
plain("Add Sub Mul Div", lambda d: [d.partner()])
plain("Max Min Sum Mean PRelu Less Greater And Or Xor", lambda d: [d.partner()])
plain("Mod", lambda d: [np.array(d.one_of(2, -3), d.dtype)], fmod=Draw.flag)
plain("Pow", lambda d: [d.one_of(2.0, 3.0, 2)])
plain("Clip", min=lambda d: d.one_of(None, -0.5), max=Draw.real)
plain("Cast", to=lambda d: d.one_of(1, 1, 6, 7, 9, 11))
plain("Softmax LogSoftmax Hardmax", axis=lambda d: d.one_of(None, d.axis()))
plain("Flatten", axis=lambda d: d.integer(0, d.rank))
plain("Transpose", perm=lambda d: d.one_of(None, d.random.permutation(d.rank).tolist()))
plain("Squeeze", axes=lambda d: d.one_of([d.shape.index(1)], *[None] * (d.rank < 3)))
plain("Unsqueeze", axes=lambda d: d.axes(d.integer(1, 2)))
plain("Tile", lambda d: [d.integers(0, 3, d.rank)])
plain("Expand", lambda d: [[2, *(d.one_of(1, n if n > 1 else 3) for n in d.shape)]])
plain("Trilu", k=lambda d: d.integer(-2, 2), upper=Draw.flag)
plain("CumSum", axis=Draw.axis, exclusive=Draw.flag, reverse=Draw.flag)
plain("ArgMax ArgMin", axis=Draw.axis, keepdims=Draw.flag, select_last_index=Draw.flag)
plain("Concat", lambda d: [d.one_of(*d.values)], axis=Draw.axis)
plain("MatMul", lambda d: [d.array(d.shape[-1], *d.integers(1, 4, d.integer(0, 1)))])
plain("LpNormalization", axis=Draw.axis, p=lambda d: d.one_of(1, 2))
plain("InstanceNormalization", lambda d: [d.array(d.shape[1]), d.array(d.shape[1])])
plain("GlobalAveragePool GlobalMaxPool EyeLike")
plain("DepthToSpace SpaceToDepth", blocksize=lambda d: 2)
plain("Unique", outputs=4, axis=lambda d: d.one_of(None, d.axis()), sorted=Draw.flag)
plain("Compress", lambda d: [d.random.random(d.shape[0]) < 0.6], axis=lambda d: d.one_of(None, 0))
for _ in range(2):
    plain(
        " ".join(f"Reduce{name}" for name in REDUCTIONS.split()),
        axes=lambda d: d.one_of(None, d.axes(), d.axes()),
        keepdims=Draw.flag,
    )


@recipe("Where")
def _where(d, _):
    tests = [name for name, value in d.values.items() if value.dtype == bool]
    return [d.one_of(d.random.random(d.shape[-1:]) < 0.5, *tests), d.x, d.partner()], {}


@recipe("Reshape")
def _reshape(d, _):
    kept = d.integer(0, d.rank)
    rest = d.one_of([-1], [1, -1], [math.prod(d.shape[kept:]), 1], d.shape[kept:][::-1])
    return [d.x, np.array([*[0] * kept, *rest], "int64")], {}


@recipe("Slice")
def _slice(d, _):
    axes = d.axes()
    starts, ends = (
        [d.one_of(d.integer(-7, 7), d.integer(-2, 2), END, -END) for _ in axes] for _ in "se"
    )
    steps = d.one_of(None, [d.one_of(1, 2, -1, -3) for _ in axes])
    if steps:  # ONNX Runtime takes this end for "open" in both directions.
        ends = [
            7 if end == END and step < 0 else end for end, step in zip(ends, steps, strict=True)
        ]
    return [d.x], {"starts": starts, "ends": ends, "axes": axes, "steps": steps}


@recipe("Pad")
def _pad(d, _):
    mode = d.one_of("constant", "constant", "edge", "reflect", "wrap" if d.opset >= 19 else "edge")
    pads = d.integers(-1 if mode == "constant" else 0, 2, 2 * d.rank)
    return [d.x], {
        "pads": pads,
        "mode": mode,
        "value" if d.opset < 11 else "constant_value": d.real(),
    }


@recipe("Split")
def _split(d, _):
    first = d.integer(0, size := d.shape[axis := d.axis()])
    return [d.x], {"axis": axis, "split": [first, size - first]}, 2


@recipe("Gather")
def _gather(d, _):
    at = d.indices(d.shape[axis := d.axis()], *d.integers(1, 3, d.integer(0, 2)))
    return [d.x, at], {"axis": axis}


@recipe("GatherElements", "ScatterElements")
def _elements(d, op_type):
    at = d.indices(d.shape[axis := d.axis()], *(d.integer(1, size) for size in d.shape))
    if op_type == "GatherElements":
        return [d.x, at], {"axis": axis}
    reduction = d.one_of("add", "mul", "max", "min")
    return [d.x, at, d.array(*at.shape)], {"axis": axis, "reduction": reduction}


@recipe("GatherND", "ScatterND")
def _coordinates(d, op_type):
    depth = d.integer(1, d.rank)
    at = np.stack([d.indices(size, 1) for size in d.shape[:depth]], -1)
    return [d.x, at, *[d.array(1, *d.shape[depth:])] * (op_type == "ScatterND")], {}


@recipe("TopK")
def _top(d, _):
    k = d.integer(1, d.shape[axis := d.axis()])
    count = {"k": k} if d.opset < 10 else {"K": [k]}
    return [d.x], {"axis": axis, "largest": d.flag(), **count}, 2


@recipe("OneHot")
def _one_hot(d, _):
    return [d.x, d.integer(1, 4), [-1.0, 2.0]], {"axis": d.axis(1)}


@recipe("Gemm")
def _gemm(d, _):
    turn_a, turn_b, width = d.integer(0, 1), d.integer(0, 1), d.integer(1, 4)
    weight = d.array(*[d.shape[1 - turn_a], width][:: -1 if turn_b else 1])
    settings = {"transA": turn_a, "transB": turn_b, "alpha": d.real(), "beta": d.real()}
    return [d.x, weight, d.array(d.one_of(1, width))], settings


@recipe("LayerNormalization")
def _layer_norm(d, _):
    shape = d.shape[(axis := d.axis()) :]
    return [d.x, d.array(*shape), d.array(*shape)], {"axis": axis, "epsilon": 0.01}


@recipe("Conv", "ConvTranspose", "MaxPool", "AveragePool")
@recipe("Conv", "MaxPool", "AveragePool")
def _window(d, op_type):
    spatial, channels = d.rank - 2, d.shape[1]
    kernel = [d.integer(1, min(3, size)) for size in d.shape[2:]]
    settings = {"kernel_shape": kernel, "strides": d.integers(1, 2, spatial)}
    settings["pads"] = [d.integer(0, size - 1) for size in kernel * 2]
    if "Pool" in op_type:
        counts = {"count_include_pad": d.flag()} if op_type == "AveragePool" else {}
        return [d.x], settings | counts | {"ceil_mode": d.flag()}
    group = d.one_of(1, channels)
    sizes = (2 * group, channels // group) if op_type == "Conv" else (channels, 2)
    settings |= {"group": group, "dilations": d.integers(1, 2, spatial)}
    return [d.x, d.array(*sizes, *kernel) / 2], settings
