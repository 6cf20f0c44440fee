"""Quantised operators and narrow types, against ONNX Runtime, in both directions."""

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

from eshkol_import_onnx import backend
from eshkol_lang.errors import EshkolError
from eshkol_lang.ops.gguf import FORMATS
from eshkol_lang.tensors.dtypes import BY_NAME
from eshkol_onnx_ops.types import to_code
from support.models import export, normal, port
from support.quantized import Input, codes, node_model, run_as_written, scales

S, T, U = np.float32(0.02), np.float32(0.031), np.float32(0.7)
Z, W = np.uint8(120), np.int8(-3)
X, IMAGE = Input(codes("u8", 3, 8), 1), Input(codes("u8", 2, 4, 7, 6), 1)
SIGNED = Input(codes("i8", 2, 4, 7, 6), 1)
FLOATS, IDS = Input(normal(2, 3, 40), 2), Input([[0, 4], [-1, 2]], 2)
MATRIX, KERNELS = codes("i8", 8, 5, most=64), codes("i8", 6, 2, 3, 2, most=64)
WINDOW = {"group": 2, "strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 2, 1]}
HALVES = Input(5 * normal(2000, dtype="float16"))


def case(operator, *operands, quick=False, **attributes):
    marks = [] if quick else [pytest.mark.full]
    return pytest.param(operator, operands, attributes, marks=marks, id=operator.split(".")[-1])


def fused(op_type, *operands, **attributes):
    return case(f"com.microsoft.{op_type}", *operands, **attributes)


def n_bits(bits, zero=None, groups=None, bias=None, x=FLOATS, **options):
    data, scale = codes("u8", 30, 3, 2 * bits), scales(90, dtype=x.array.dtype)
    shape = {"K": 40, "N": 30, "block_size": 16, "bits": bits}
    return fused("MatMulNBits", x, data, scale, zero, groups, bias, **shape, **options)


def block_gather(data, zero=None, scale=(5, 2), **options):
    return fused("GatherBlockQuantized", data, IDS, scales(*scale), zero, block_size=16, **options)


def embeddings():
    tables = [codes("u8", *shape, seed=n) for n, shape in enumerate([(9, 8)] * 3 + [(8,)] * 2)]
    ids, mask = Input(np.int32([[0, 4, 8]])), Input(np.int32([[1, 1, 0]]))
    return fused("QEmbedLayerNormalization", ids, ids, *tables, mask, *[S] * 5, *[Z] * 5, outputs=2)


CASES = [
    case("QuantizeLinear", FLOATS, S, W, opset=10),
    case("QuantizeLinear", FLOATS, scales(40), codes("u16", 40), axis=-1),
    case("QuantizeLinear", HALVES, np.float16(0.0713), W, opset=21, quick=True),
    case("QuantizeLinear", HALVES, np.float16(0.0713), W, opset=23),
    case("QuantizeLinear", Input(normal(5, 7)), 9 * scales(5, 3), codes("i4", 5, 3), block_size=3),
    case("QuantizeLinear", FLOATS, S, output_dtype=onnx.TensorProto.INT8),
    case("QuantizeLinear", FLOATS, S / 9, np.zeros((), BY_NAME["f8e4m3fnuz"]), saturate=0),
    case("QuantizeLinear", Input(np.float32([np.nan, np.inf, -np.inf, 0.5, 1.5])), U, W),
    case(
        "DequantizeLinear", Input(codes("u2", 5, 7)), scales(2, 7), axis=0, block_size=3, opset=25
    ),
    case("DequantizeLinear", Input(codes("i32", 7)), scales(7), axis=0, opset=13),
    case("DequantizeLinear", Input(codes("f8e5m2", 7)), np.float16(0.3)),
    case("DynamicQuantizeLinear", FLOATS, outputs=3),
    case("MatMulInteger", X, MATRIX, Z, codes("i8", 5)),
    case("ConvInteger", IMAGE, KERNELS.view("u1"), Z, Z, quick=True, **WINDOW),
    case("QLinearMatMul", X, S, Z, MATRIX, scales(5), codes("i8", 5, most=9), T, Z),
    case("QLinearConv", IMAGE, S, Z, KERNELS, scales(6), W, T, Z, codes("i32", 6) // 9, **WINDOW),
    case("QLinearConv", SIGNED, S, W, KERNELS, S, W, T, W, group=2, auto_pad="SAME_LOWER"),
    case("BitShift", X, codes("u8", 8) % 12, direction="RIGHT", opset=11),
    case("Transpose", Input(codes("i4", 3, 5))),
    case("Cast", FLOATS, to=to_code(BY_NAME["i4"])),
    case("Cast", Input(codes("bf16", 5)), to=to_code(BY_NAME["f8"])),
    fused("QuantizeLinear", FLOATS, scales(40), codes("i16", 40), axis=2),
    fused("DequantizeLinear", X, scales(8), codes("u8", 8), axis=1),
    fused(
        "DynamicQuantizeMatMul", FLOATS, codes("u8", 40, 5), scales(5), codes("u8", 5), normal(5)
    ),
    fused("MatMulIntegerToFloat", X, MATRIX, S, scales(5), Z, None, normal(5)),
    fused("QGemm", X, S, Z, MATRIX.T, scales(5), codes("i8", 5), codes("i32", 5), U, Z, transB=1),
    fused("QGemm", Input(X.array.T), S, Z, MATRIX, T, W, transA=1, alpha=0.5),
    fused("QLinearAdd", X, S, Z, codes("u8", 8), T, Z, np.float32(0.0473), Z, quick=True),
    fused("QLinearMul", SIGNED, S, W, codes("i8", 6), T, W, np.float32(0.0473)),
    fused("QLinearSigmoid", X, S, Z, np.float32(1 / 256), np.uint8(0)),
    fused("QLinearLeakyRelu", SIGNED, S, W, T, W, alpha=0.3),
    fused("QLinearConcat", T, Z, X, S, Z, X, T, Z, axis=1),
    fused("QLinearWhere", Input(X.array > 99), X, S, Z, codes("u8", 8), T, Z, T, np.uint8(9)),
    fused("QLinearGlobalAveragePool", IMAGE, S, Z, T, Z, channels_last=1),
    fused("QLinearGlobalAveragePool", SIGNED, S, W, T, W),
    fused("QLinearAveragePool", IMAGE, S, Z, T, Z, kernel_shape=[3, 2], pads=[1, 1, 1, 0]),
    *(
        fused("QLinearAveragePool", SIGNED, S, W, T, W, kernel_shape=[3, 2], strides=[2, 2], **more)
        for more in (
            {"channels_last": 1, "ceil_mode": 1},
            {"count_include_pad": 1, "pads": [1, 0, 1, 1]},
            {"count_include_pad": 1, "ceil_mode": 1},
            {"auto_pad": "SAME_UPPER"},
        )
    ),
    fused(
        "QAttention",
        Input(codes("u8", 2, 3, 8), 2),
        codes("i8", 8, 24, most=64),
        normal(24),
        S,
        S,
        Input(np.int32([3, 2]), 1),
        Z,
        W,
        num_heads=2,
    ),
    embeddings(),
    n_bits(4, codes("u8", 30, 2), bias=normal(30), quick=True),
    n_bits(4, 7 + normal(90)),
    n_bits(4, 7 + normal(90), np.int32(np.arange(40) * 7 % 3)),
    n_bits(4, x=Input(normal(3, 40, dtype="float16"))),
    *(n_bits(bits) for bits in (2, 4, 8)),
    n_bits(2, codes("u8", 30)),
    n_bits(8, codes("u8", 90)),
    fused("MatMulNBits", FLOATS, Input(codes("u8", 6, 3, 8)), scales(18), K=40, N=6, block_size=16),
    block_gather(codes("i4", 5, 30), quick=True),
    block_gather(codes("u4", 5, 30)),
    block_gather(codes("u4", 5, 30), codes("u4", 5, 2)),
    block_gather(codes("u8", 5, 16)),
    block_gather(codes("u8", 5, 24), codes("u8", 5, 2), (5, 3)),
    block_gather(codes("u8", 5, 8), codes("u8", 5, 1), bits=2),
    block_gather(codes("u8", 5, 32), bits=8),
    block_gather(codes("f8", 5, 32), scale=(1, 2)),
    block_gather(codes("i4", 20, 5), codes("i4", 2, 5), (2, 5), gather_axis=1, quantize_axis=0),
    *(
        fused("MatMulBnb4", FLOATS, codes("u8", 140), scales(18), block_size=16, **options)
        for options in (
            {"quant_type": 0, "K": 40, "N": 7},
            {"quant_type": 1, "K": 40, "N": 7},
        )
    ),
]


def assert_agree(actual, expected):
    """Codes are equal. Floats may differ by the order of a sum."""
    for name, theirs in expected.items():
        ours = actual[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        limit = {"float32": 1e-5, "float16": 4e-3}.get(theirs.dtype.name, 0)
        assert_allclose(ours.astype(float), theirs.astype(float), limit, limit)


def assert_both_ways(original, feed, folder):
    expected, model = run_as_written(original, feed), port(original, folder)
    assert_agree(model(feed), expected)
    exported = export(model, folder)
    assert {node.domain for node in exported.graph.node} == {""}
    assert_agree(run_as_written(exported, feed), expected)
    return model


@pytest.mark.parametrize(("operator", "operands", "attributes"), CASES)
def test_an_operator_agrees_with_onnxruntime(operator, operands, attributes, tmp_path):
    model = assert_both_ways(*node_model(operator, operands, **attributes), tmp_path)
    assert not any("scale" in path or "zero" in path for path in model._trained())


@pytest.mark.parametrize(("opset", "scale"), [(11, 1 / 256), (13, 1 / 256), (13, 0.0031)])
def test_a_quantised_softmax_follows_its_opset_attribute(opset, scale, tmp_path):
    operands = [Input(codes("u8", 2, 3, 4)), S, Z, np.float32(scale), np.uint8(0)]
    original, feed = node_model("com.microsoft.QLinearSoftmax", operands, axis=1)
    original.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    assert_both_ways(original, feed, tmp_path)


@pytest.mark.full
def test_what_onnxruntime_ignores_on_the_cpu_follows_its_documentation():
    def run(op_type, *operands, **attributes):
        original, feed = node_model(
            f"com.microsoft.{op_type}", operands, block_size=16, **attributes
        )
        return backend.run_model(original, feed)[0]

    eye, data = Input(np.eye(32, dtype="float32")), codes("u8", 32, 2, 8)
    plain, turned = (
        run("MatMulBnb4", eye, data.ravel(), scales(64), K=32, N=32, quant_type=1, transB=turn)
        for turn in (0, 1)
    )
    assert_array_equal(plain, turned.T)
    packed, floats = (
        run("MatMulNBits", eye, data, scales(64), zero, np.int32([1, 0] * 16), K=32, N=32)
        for zero in (np.full(32, 0x53, "u1"), np.float32([3, 5] * 32))
    )
    assert_array_equal(packed, floats)


@pytest.mark.parametrize("x64", [True, False])
def test_compiling_moves_no_tie(x64, tmp_path):
    scale = np.float32(0.0173)
    ties = (np.arange(-9000, 9000, dtype="float32") + 0.5) * scale
    x = np.stack([np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf)])
    assert (np.rint(x * (1 / scale)) != np.rint(x / scale)).any()
    original, feed = node_model("QuantizeLinear", [Input(x), scale, np.int16(0)])
    model = port(original, tmp_path)
    with jax.enable_x64(x64):
        assert_array_equal(jax.jit(model.apply)({}, feed)["out0"], np.rint(x / scale))


@pytest.mark.parametrize("saturate", [1, pytest.param(0, marks=pytest.mark.full)])
@pytest.mark.parametrize(
    ("name", "options"),
    [(name, {}) for name in ("f8", "f8e4m3fnuz", "f8e5m2", "f8e5m2fnuz")]
    + [("f8e8m0", {"round_mode": mode}) for mode in ("up", "down", "nearest")],
)
def test_a_cast_to_float8_has_the_bits_of_onnxruntime(name, options, saturate):
    x = (np.arange(2**16, dtype="u4") << 16).view("f4")
    x = np.concatenate([x, (x.view("u4") + 1).view("f4"), (x.view("u4") - 1).view("f4")])
    to = to_code(BY_NAME[name])
    original, feed = node_model("Cast", [Input(x)], 25, to=to, saturate=saturate, **options)
    ours, theirs = backend.run_model(original, feed)[0], run_as_written(original, feed)["out0"]
    if not (saturate or options):  # Just past the largest value, the runtime strays from ONNX.
        with np.errstate(all="ignore"):
            theirs = x.astype(ours.dtype)
    is_number = ~np.isnan(theirs.astype("f4"))
    wrong = (ours.view("u1") != theirs.view("u1")) & (is_number | ~np.isnan(ours.astype("f4")))
    assert not wrong.any(), (x[wrong], ours[wrong], theirs[wrong])


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.full] * (name != "q4_k")) for name in FORMATS]
)
def test_a_gguf_format_agrees_with_the_onnx_library(name):
    elements, length, _ = FORMATS[name]
    data, shape = Input(codes("u8", 60 * length)), [30, 2 * elements]
    original, feed = node_model("DequantizePacked", [data], 29, format=f"gguf:{name}", shape=shape)
    with np.errstate(all="ignore"):
        expected = ReferenceEvaluator(original).run(None, feed)[0]
    assert_allclose(backend.run_model(original, feed)[0], expected, 1e-6, 2e-37)


@pytest.mark.full
@pytest.mark.parametrize("word", ["u8", "u32"])
@pytest.mark.parametrize(("radix", "group"), [(2, 1), (3, 5), (32, 1), (256, 1), (7, 22), (4, 2)])
def test_packing_agrees_with_the_onnx_library(radix, group, word):
    digits = np.random.default_rng(radix).integers(0, radix, (47, 3)).astype("u1")
    settings = {"opset": 29, "radix": radix, "group_size": group, "axis": 0}
    pack, feed = node_model(
        "Pack", [Input(digits, 1)], output_type=to_code(BY_NAME[word]), **settings
    )
    words = ReferenceEvaluator(pack).run(None, feed)[0]
    assert_array_equal(backend.run_model(pack, feed)[0], words, strict=True)
    unpack, feed = node_model("Unpack", [Input(words), 47], **settings)
    assert_array_equal(backend.run_model(unpack, feed)[0], digits, strict=True)


@pytest.mark.parametrize(
    ("operator", "operands", "attributes", "message"),
    [
        ("Cast", [X], {"to": onnx.TensorProto.FLOAT6E2M3, "opset": 28}, "FLOAT6E2M3"),
        ("BitCast", [X], {"to": 1, "opset": 26}, "cannot read 8 bits as 32"),
        ("QuantizeLinear", [FLOATS, scales(7)], {"axis": 2}, "got 7 and 40"),
        ("DequantizePacked", [X], {"format": "gguf:iq2_s", "shape": [256], "opset": 29}, "iq2_s"),
        (*n_bits(3).values, "bits = 3"),
        (*n_bits(4, weight_prepacked=1).values, "weight_prepacked = 1"),
        ("com.microsoft.QLinearSigmoid", [X, S], {}, "too few inputs"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(operator, operands, attributes, message):
    with pytest.raises(EshkolError, match=message):
        backend.prepare(node_model(operator, operands, **attributes)[0])
