"""Each operator, imported and exported again, against ONNX Runtime."""

import numpy as np
import pytest

from support.models import assert_round_trip, normal, one_node

X, Y = normal(2, 3, 4), normal(2, 3, 4, seed=1)
UNIT = np.tanh(X) * 0.9
IMAGE = normal(2, 4, 7, 6)
INTEGERS, DIVISORS = np.array([7, -7, 7, -7, 2**40 + 7]), np.array([2, 2, -2, -2, 3])
FLAGS = X > 0
CHANNELS = [normal(4, seed=seed) for seed in range(3)]
END = 2**63 - 1


def case(op_type, *inputs, **options):
    label = "-".join([op_type, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(op_type, inputs, options, id=label.replace(" ", ""))


UNARY = """Abs Atan Asinh Ceil Cos Cosh Elu Erf Exp Floor HardSigmoid HardSwish Identity IsNaN
LeakyRelu Neg Reciprocal Relu Selu Sigmoid Sign Sin Sinh Softplus Softsign Tan Tanh Size Shape
GlobalAveragePool GlobalMaxPool Flatten Transpose ArgMax ArgMin"""
BINARY = "Add Sub Mul Div Max Min Sum Mean Equal Less Greater LessOrEqual GreaterOrEqual"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Prod SumSquare"
COORDINATES = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]

CASES = [
    *(case(name, X) for name in UNARY.split()),
    *(case(name, UNIT) for name in ["Acos", "Asin", "Atanh"]),
    *(case(name, UNIT + 2) for name in ["Acosh", "Log", "Sqrt", "ReduceLogSum"]),
    *(case(name, X, Y[0, :, :1]) for name in BINARY.split()),
    *(case(name, FLAGS, Y > 0) for name in ["And", "Or", "Xor"]),
    *(case(f"Reduce{name}", X, axes=[0, -1], keepdims=0) for name in REDUCTIONS.split()),
    case("ReduceMean", X, [1], opset=18),
    case("ReduceSum", X),
    case("ReduceSum", X, noop_with_empty_axes=1),
    case("Not", FLAGS),
    case("Where", FLAGS, X, 0.5),
    case("Round", np.float32([0.5, 1.5, 2.5, -0.5, -2.5])),
    case("Cast", X * 3, to=7),
    case("Div", INTEGERS, DIVISORS),
    case("Mod", INTEGERS, DIVISORS),
    case("Mod", X, Y, fmod=1),
    case("Pow", X, 3.0),
    case("Pow", UNIT + 2, Y, opset=11),
    case("IsInf", np.float32([np.inf, -np.inf, 1]), detect_negative=0),
    case("Clip", X, opset=10, min=-0.5, max=0.25),
    case("Clip", X, None, 0.25),
    case("Gelu", X, opset=20),
    case("Gelu", X, opset=20, approximate="tanh"),
    case("Mish", X, opset=18),
    case("PRelu", X, normal(4)),
    case("Dropout", X),
    case("Softmax", X, opset=11, axis=1),
    case("Softmax", X, opset=13, axis=1),
    case("LogSoftmax", X, opset=11),
    case("ArgMax", np.float32([[1, 3, 3], [2, 2, 0]]), axis=1, select_last_index=1),
    case("CumSum", X, 1, exclusive=1, reverse=1),
    case("MatMul", X, normal(4)),
    case("Gemm", normal(4, 3), normal(5, 4), normal(5), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("Einsum", X, Y, equation="bij,bkj->bik"),
    case("Reshape", X, [0, -1]),
    case("Squeeze", X[:1], opset=11, axes=[0]),
    case("Unsqueeze", X, [-1, 0]),
    case("Expand", X[:, :1], [3, 1, 5, 1]),
    case("Tile", X, [1, 2, 3]),
    case("Concat", X, Y, axis=-2),
    case("Split", X, [1, 3], axis=2, outputs=2),
    case("Split", IMAGE, opset=18, axis=2, num_outputs=3, outputs=3),
    case("Trilu", X, 1, upper=0),
    case("ConstantOfShape", [2, 3]),
    case("Range", 0.5, 3.0, 0.75),
    case("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    case("SpaceToDepth", normal(1, 2, 4, 6), blocksize=2),
    case("Slice", X, [1, -3], [END, -1], [0, 2]),
    case("Slice", X, [-1], [-END], [2], [-2], opset=13),
    case("Slice", X, [-9], [-END], [1], [-1], opset=14),
    case("Slice", X, opset=9, starts=[1], ends=[99], axes=[1]),
    case("Gather", X, np.array([[-1, 0], [2, 1]]), axis=1),
    case("GatherElements", X, np.array([[[3, -1]], [[0, 2]]]), axis=2),
    case("GatherND", X, np.array([[1], [-1]]), batch_dims=1),
    case("ScatterND", X, np.array([[1, 2], [0, 0]]), normal(2, 4)),
    *(case("Pad", X, [0, 1, 2, 0, 2, 1], mode=mode) for mode in ["reflect", "edge"]),
    case("Pad", X, [0, -1, 2, 0, 1, -2], 1.5),
    case("LayerNormalization", X, normal(3, 4), normal(3, 4, seed=1), axis=1, epsilon=0.1),
    case("RMSNormalization", X, normal(4), opset=23),
    case("BatchNormalization", IMAGE, *CHANNELS, abs(CHANNELS[0])),
    case("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    case("GroupNormalization", IMAGE, *CHANNELS[:2], opset=21, num_groups=2),
    case("LRN", IMAGE, size=3, alpha=0.3),
    case("Conv", IMAGE, normal(6, 2, 3, 2), normal(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
    case("Conv", IMAGE, normal(3, 4, 2, 2), auto_pad="SAME_LOWER"),
    case("Conv", X, normal(5, 3, 2), dilations=[2]),
    case("ConvTranspose", IMAGE, normal(4, 3, 3, 3), group=2, strides=[2, 2], pads=[1, 0, 1, 1]),
    case("ConvTranspose", IMAGE, normal(4, 1, 3, 3), strides=[3, 2], output_padding=[2, 1]),
    case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], dilations=[2, 1]),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1]),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], auto_pad="SAME_UPPER", count_include_pad=1),
    case(
        "AveragePool",
        IMAGE,
        opset=19,
        kernel_shape=[3, 2],
        strides=[3, 3],
        ceil_mode=1,
        count_include_pad=1,
    ),
    case("Affine", X, opset=9, alpha=2.0, beta=0.5),
    case("ScaledTanh", X, opset=9, alpha=2.0, beta=0.5),
    case("ParametricSoftplus", X, opset=9, alpha=2.0, beta=0.5),
    case("ImageScaler", IMAGE, opset=8, scale=0.5, bias=[1.0, 2.0, 3.0, 4.0]),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 1]),
    case("Crop", IMAGE, opset=8, border=[1, 2, 0, 1], scale=[2, 3]),
    case("Upsample", IMAGE, [1.0, 1.0, 2.0, 3.0], opset=9),
    case("Resize", IMAGE, [1.0, 1.0, 0.6, 1.7], opset=10, mode="linear"),
    *(
        case("Resize", IMAGE, None, None, [2, 4, 3, 11], mode=m, coordinate_transformation_mode=c)
        for m in ["nearest", "linear", "cubic"]
        for c in COORDINATES
    ),
]


@pytest.mark.parametrize(("op_type", "inputs", "options"), CASES)
def test_an_operator_agrees_with_onnxruntime_in_both_directions(op_type, inputs, options, tmp_path):
    model, feed = one_node(op_type, inputs, **options)
    assert_round_trip(model, [feed], tmp_path)
