"""Models that between them use every op that a portable export has."""

import re

import numpy as np
import onnx

from support.models import normal, parse

SIZES = {"N": 1, "S": 6}, {"N": 3, "S": 7}
STORED = {
    **{name: np.float32(x) for name, x in {"zero": 0, "half": 0.5, "far": -np.inf}.items()},
    "last": np.int64(-1),
    "naught": np.int64(0),
    "unit": np.int64(1),
    **{f"i{n}".replace("-", "_"): np.array([n]) for n in (-99, -3, -1, 0, 1, 2, 99)},
    "i13": np.array([1, 3]),
    "least": np.array([-(2**63)]),
    "picks": np.array([[3, -1], [0, 0]]),
    "flat": np.array([0, -1]),
    "twice": np.array([2, 1, 2]),
    "widths": np.array([0, 1, 2, 0, 0, 3]),
    "border": np.array([0, 0, 2, 0, 0, 3]),
    "four": np.array([4]),
    "truths": np.array([0, 1], "float32"),
}

# Each is the inputs, then a node on each line. What is named y… is an output, w3_4 is a weight of
# that shape, and v3 one that is positive.
CASES = {
    "arithmetic": """float[N,3,4] x, float[N,1,4] z
        y1 = Add(x, z)
        y2 = Sub(w3_1, x)
        y3 = Mul(x, z)
        y4 = Mul(half, x)
        y5 = Div(x, v4)
        y6 = Pow(v4, x)
        y7 = Max(x, z)
        y8 = Min(x, half)
        y9 = Neg(x)
        a = Abs(x)
        y10 = Sqrt(a)
        y11 = Log(a)
        y12 = Exp(x)
        y13 = Sin(x)
        y14 = Cos(x)
        y15 = Reciprocal(x)
        y16 = Sign(x)
        y17 = Clip(x, zero, half)
        y18 = Clip(x, zero)""",
    "activations": """float[N,3,4] x
        y1 = Relu(x)
        y2 = LeakyRelu(x)
        y3 = LeakyRelu<alpha=0.2>(x)
        y4 = Elu(x)
        y5 = Elu<alpha=0.3>(x)
        y6 = Sigmoid(x)
        y7 = Tanh(x)
        y8 = Softplus(x)
        y9 = Mish(x)
        y10 = HardSigmoid(x)
        y11 = HardSwish(x)
        y12 = Gelu<approximate="tanh">(x)
        y13 = Softmax(x)
        y14 = Softmax<axis=1>(x)
        y15 = LogSoftmax(x)
        y16 = LogSoftmax<axis=0>(x)
        y17 = PRelu(x, w4)
        y18 = Selu(x)
        n = Neg(x)
        s = Sigmoid(n)
        y19 = Mul(n, s)""",
    "logic": """float[N,4] x, int64[N,4] k
        r = Relu(x)
        y1 = Less(x, w4)
        y2 = Greater(x, zero)
        y3 = LessOrEqual(r, zero)
        y4 = GreaterOrEqual(k, unit)
        y5 = Equal(k, unit)
        y6 = And(y1, y2)
        y7 = Or(y1, y2)
        y8 = Xor(y1, y2)
        y9 = Not(y1)
        y10 = Where(y2, x, far)
        l = Log(x)
        y11 = IsNaN(l)
        y12 = Cast<to=9>(k)
        y13 = Cast<to=1>(k)
        y14 = Cast<to=10>(x)""",
    "reductions": """float[N,3,4,2] x, float[N,5] m
        y1 = ReduceSum(x, i13)
        y2 = ReduceMean<keepdims=0>(x, i_1)
        y3 = ReduceMax<keepdims=0>(x)
        y4 = ReduceMin<keepdims=0>(m, i0)
        y5 = ReduceL2(m, i1)
        y6 = ReduceLogSumExp(x, i2)
        r = Relu(x)
        y7 = ArgMax<axis=-1>(r)
        y8 = ArgMin<axis=1, keepdims=0>(r)
        y9 = GlobalAveragePool(x)
        y10 = GlobalMaxPool(x)
        y11 = Add(y3, y3)""",
    "products": """float[N,3,4] x, float[N,4] m, float[N,1,4,2] z
        y1 = Gemm<transB=1, alpha=0.5>(m, w5_4, w5)
        y2 = MatMul(x, w4_5)
        y3 = MatMul(x, w4)
        y4 = MatMul(w3, x)
        y5 = MatMul(w5_3_4, z)
        y6 = MatMul(w2_3, x)
        y7 = Gemm<transA=1>(m, m)""",
    "norms": """float[N,4,3,2] x
        y1 = LayerNormalization(x, v2, w2)
        y2 = LayerNormalization<axis=2, epsilon=0.1>(x, v3_2)
        y3 = RMSNormalization<epsilon=0.1>(x, v2)
        y4 = BatchNormalization<epsilon=0.1>(x, w4, w4_, w4__, v4)
        y5 = InstanceNormalization(x, v4, w4)
        y6 = GroupNormalization<num_groups=2>(x, v4, w4)""",
    "convolutions": """float[N,4,S,5] x, float[N,2,S] z
        y1 = Conv<pads=[1,0,2,1], strides=[2,1]>(x, w3_4_3_2, w3)
        y2 = Conv<group=2, dilations=[2,1]>(x, w6_2_2_2)
        y3 = Conv<group=4, auto_pad="SAME_LOWER", strides=[2,2]>(x, w4_1_3_2, w4)
        y4 = Conv<auto_pad="SAME_UPPER">(z, w3_2_2, w3)""",
    "pools": """float[N,2,S,5] x
        y1 = MaxPool<kernel_shape=[2,3], strides=[2,1], pads=[1,1,0,1]>(x)
        y2 = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)
        y3 = MaxPool<kernel_shape=[2,2], dilations=[2,1]>(x)
        y4 = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0]>(x)
        y5 = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)
        y6 = AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER">(x)
        y7 = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1,
                         count_include_pad=1>(x)""",
    "shapes": """float[N,S,4] x, float[N,1,4] z
        y1 = Reshape(x, flat)
        y2 = Flatten<axis=2>(x)
        y3 = Squeeze(z, i1)
        y4 = Unsqueeze(x, i13)
        y5 = Transpose<perm=[2,0,1]>(x)
        y6 = Transpose(y3)
        y7 = Concat<axis=-2>(x, z, x)
        y8 = Tile(x, twice)
        y9 = Shape(x)
        y10 = Expand(z, y9)
        y11 = ConstantOfShape(y9)
        y12 = Pad(x, widths, half)
        y13 = Pad<mode="reflect">(x, border)
        y14 = Trilu(x, unit)
        y15 = Trilu<upper=0>(x)""",
    "indexing": """float[N,S,4] x, int64[N,S] k
        y1 = Gather(w3_4, k)
        y2 = Gather<axis=2>(x, picks)
        y3 = Gather<axis=1>(x, last)
        y4 = Slice(x, i1, i99, i1, i2)
        y5 = Slice(x, i_3, i_1, i1)
        y6 = Slice(x, i2, i_99, i2, i_1)
        y7 = Slice(x, i_1, least, i1, i_1)
        y8, y9 = Split<axis=2>(x, i13)
        y10 = OneHot(k, four, truths)
        shape = Shape(x)
        length = Gather(shape, unit)
        y11 = Range(naught, length, unit)
        y12 = Range(length, naught, last)""",
    "attention": """float[N,4,S,4] q, float[N,2,S,4] k, float[N,S,8] x, bool[S,S] m, float[S,S] b
        y1 = Attention<is_causal=1>(q, k, k)
        y2 = Attention<scale=0.3, softcap=1.5>(q, q, q, b)
        y3 = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, m)""",
    "rotary": """float[N,2,3,6] x, int64[N,3] k
        y1 = RotaryEmbedding(x, w3_3, v3_3, k)
        y2 = RotaryEmbedding<interleaved=1, rotary_embedding_dim=4>(x, w3_2, v3_2, k)""",
}

# No ONNX operator comes down to these, so the judge is the model itself.
HANDWRITTEN = """(require eshkol/attention)
(define (forward p [x : (Tensor f32 [N S 4])] [k : (Tensor i64 [N ?])])
  (let ([y (ensure x (< (sum x) 99) "too large")])
    [(rsqrt (+ 1 (square x))) (variance x 1) (std x [0 2]) (stack [x (stop-gradient x)] -1)
     (flip x [1 2]) (reorder-parts (concat [x (- x) (exp x)] -1) [2 0 1] -1)
     (layer-norm x :axis 1) (one-hot k 3) (full [S 2] (sum x)) (silu x)
     (attention x x x :window [1 2]) (attention (slice x [1 #f] :axis 1) x x :causal #t)
     (attention x x x :mask (> (slice x [0 1] :axis 2) 0) :causal #t :fill -3)
     (attention x x x :mask (> (slice x [0 1] :axis 2) 0)) (rotary x (cos x) (sin x))
     (merge-heads (* 2 (split-heads x 2))) (linear x (eye 4) (ones 4))
     (reshape (slice x [1 #f] :axis 1) [(- S 1) -1]) y]))
"""


def build(case):
    inputs, nodes = case.split("\n", 1)
    weights = {name: x for name, x in STORED.items() if re.search(rf"\b{name}\b", nodes)}
    for name in re.findall(r"\b[wv]\d[\d_]*", nodes):
        array = normal(*map(int, re.findall(r"\d+", name)), seed=len(name))
        weights[name] = abs(array) + 0.5 if name[0] == "v" else array
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d+", nodes)))
    model = parse(f"({inputs}) => ({outputs}) {{ {nodes} }}", 23, **weights)
    return onnx.shape_inference.infer_shapes(model)


def feed_for(case, sizes):
    feed = {}
    for dtype, shape, name in re.findall(r"(\w+)\[(.*?)\] (\w+)", case.split("\n")[0]):
        x = normal(*(int(sizes.get(size, size)) for size in shape.split(",")), seed=len(feed))
        feed[name] = {"float": x, "bool": x > -1, "int64": (x * 9).astype("int64") % 3}[dtype]
    return feed
