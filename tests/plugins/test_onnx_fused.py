"""ONNX Runtime's fused layers, other than attention."""

import math

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

from eshkol_lang.errors import EshkolError
from support.layers import assert_agrees, feed_of, node_model
from support.models import SHARED, assert_same_outputs, needs_shared, normal, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")

GAMMA, BETA, BIAS = (normal(8, seed=seed) for seed in range(3))
TABLES = [normal(9, 8), normal(6, 8), normal(2, 8)]
SWIGLU = {"activation_alpha": 1.7, "activation_beta": 1.0, "swiglu_limit": 2.0, "swiglu_fusion": 1}


def case(op_type, inputs, *, quick=True, **options):
    """`inputs` makes the inputs from a tensor `[batch length 8]`."""
    marks = () if quick else pytest.mark.full
    label = "-".join([op_type, *(f"{key}={value}" for key, value in options.items())])
    return pytest.param(f"com.microsoft.{op_type}", inputs, options, marks=marks, id=label[:70])


def ids(x, count):
    return np.int32(abs(x[..., 0]) * 100) % count


def product(x):
    return [x[:, 0], normal(4, 8), normal(4)]


def experts(rows):
    weights = [normal(4, rows, 8) / 2, normal(4, rows), normal(4, 8, 6) / 2, normal(4, 8)]
    return lambda x: [x[:, 0], x[:, 0, :4] * 2, *weights]


def with_activation(name, **numbers):
    named = {f"activation_{key}": value for key, value in numbers.items()}
    return case("FusedGemm", product, quick=name == "Elu", activation=name, transB=1, **named)


CASES = [
    case("QuickGelu", lambda x: [x]),
    case("Gelu", lambda x: [x], quick=False),
    case("FastGelu", lambda x: [x, BIAS], quick=False),
    case("BiasGelu", lambda x: [x, BIAS], quick=False),
    case("FusedMatMul", lambda x: [x, -x], transA=1, transBatchA=1, transBatchB=1, alpha=0.5),
    case("TransposeMatMul", lambda x: [x, normal(4, 8)], quick=False, transB=1),
    *map(with_activation, ["Relu", "Sigmoid", "Tanh", "Softplus", "Softsign"]),
    *(with_activation(name, alpha=0.3) for name in ["Elu", "LeakyRelu", "ThresholdedRelu"]),
    *(
        with_activation(name, alpha=0.3, beta=0.6)
        for name in ["HardSigmoid", "ScaledTanh", "ParametricSoftplus"]
    ),
    with_activation("Selu", alpha=1.5, gamma=1.1),
    case("SkipLayerNormalization", lambda x: [x, x[0] ** 2, GAMMA, BETA, BIAS], outputs=4),
    case("SkipSimplifiedLayerNormalization", lambda x: [x, x**2, GAMMA, BIAS], outputs=4),
    case(
        "EmbedLayerNormalization",
        lambda x: [ids(x, 9), ids(x, 2), *TABLES, GAMMA, BETA, ids(x, 3), ids(x, 6)[:1]],
        outputs=3,
    ),
    case(
        "EmbedLayerNormalization",
        lambda x: [ids(x, 9), None, *TABLES[:2], None, GAMMA, BETA],
        quick=False,
        outputs=2,
    ),
    case("MoE", experts(12), k=2, activation_type="swiglu", normalize_routing_weights=1, **SWIGLU),
    *(
        case("MoE", experts(6), quick=False, k=2, activation_type=name)
        for name in ["relu", "gelu", "silu", "identity"]
    ),
    case(
        "CausalConvWithState",
        lambda x: [x.swapaxes(1, 2), normal(8, 1, 4), BIAS],
        outputs=2,
        dilation=2,
        activation="silu",
    ),
]


@pytest.mark.parametrize(("operator", "inputs", "options"), CASES)
def test_a_fused_layer_agrees_with_onnxruntime_at_two_sizes(operator, inputs, options, tmp_path):
    free = {3: "batch", 5: "length"}
    model, feed = node_model(operator, inputs(normal(3, 5, 8)), free=free, **options)
    assert_agrees(model, [feed, feed_of(inputs(normal(2, 1, 8)))], tmp_path)


def group_norm(x):
    grouped = x.reshape(len(x), -1, 2, 4)
    y = (grouped - grouped.mean((1, 3), keepdims=True)) / np.sqrt(
        grouped.var((1, 3), keepdims=True) + 1e-5
    )
    y = y.reshape(x.shape) * GAMMA + BETA
    return y / (1 + np.exp(-y))


def split_gelu(x):
    return x[..., :4] * x[..., 4:] * (1 + np.vectorize(math.erf)(x[..., 4:] / math.sqrt(2))) / 2


IMAGE, X, SKIP = normal(2, 3, 3, 8), normal(2, 3, 8), normal(2, 8)


@pytest.mark.parametrize(
    ("op_type", "inputs", "expected"),
    [
        ("BiasAdd", [X, BIAS, X**2], X + BIAS + X**2),
        ("BiasSplitGelu", [X, BIAS], split_gelu(X + BIAS)),
        ("GroupNorm", [IMAGE, GAMMA, BETA], group_norm(IMAGE)),
        ("SkipGroupNorm", [IMAGE, GAMMA, BETA, SKIP], group_norm(IMAGE + SKIP[:, None, None])),
    ],
)
@pytest.mark.full
def test_a_layer_with_no_cpu_kernel_agrees_with_its_formula(op_type, inputs, expected, tmp_path):
    options = {"groups": 2, "activation": 1} if "Norm" in op_type else {}
    model, feed = node_model(f"com.microsoft.{op_type}", inputs, **options)
    assert_allclose(port(model, tmp_path)(feed)["out0"], expected, 1e-5, 1e-6)


@needs_shared
@pytest.mark.parametrize("name", ["ms_fused_ops", "lstm_bidirectional_lens", "omitted_optionals"])
def test_a_shared_case_matches(name, tmp_path):
    folder = SHARED / "onnx" / "cases" / name
    model = port(onnx.load(folder / "model.onnx"), tmp_path)
    for inputs in folder.glob("inputs*.npz"):
        expected = np.load(folder / inputs.name.replace("inputs", "expected"))
        assert_same_outputs(model(dict(np.load(inputs))), dict(expected))


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("FusedGemm", product(X), {"activation": "Mish"}, "the activation 'Mish'"),
        ("MoE", experts(6)(X), {"use_sparse_mixer": 1}, "use_sparse_mixer = 1"),
        ("BiasGelu", [X, normal(5)], {}, "cannot broadcast"),
    ],
)
def test_a_use_without_a_translation_is_refused(op_type, inputs, options, message, tmp_path):
    with pytest.raises(EshkolError, match=message):
        port(node_model(f"com.microsoft.{op_type}", inputs, **options)[0], tmp_path)
