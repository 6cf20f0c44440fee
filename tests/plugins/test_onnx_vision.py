"""The image, box and signal operators, beyond what ONNX's node tests cover."""

import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx import helper

from eshkol_import_onnx import backend
from eshkol_lang.errors import EshkolError
from support.models import (
    SHARED,
    assert_round_trip,
    needs_shared,
    normal,
    one_node,
    parse,
    port,
    run_onnxruntime,
)
from support.spatial_draws import DRAWS

pytestmark = pytest.mark.usefixtures("quickly_compiled")

IMAGE = normal(1, 2, 6, 8)
SEEDS = [
    0,
    *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4)),
    *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(4, 24)),
]


def run(op_type, *inputs, **options):
    return backend.run_model(*one_node(op_type, inputs, **options))[0]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("draw", DRAWS)
def test_random_attributes_agree_with_onnxruntime(draw, seed, tmp_path):
    op_type, inputs, options = DRAWS[draw](np.random.default_rng(seed))
    model, feed = one_node(op_type, inputs, **options)
    assert_round_trip(model, [feed], tmp_path)


FREE = {
    "conv-transpose": "y = ConvTranspose <strides=[3,3], output_shape=[16,20]> (x, w, b)",
    "fit": 'y = Resize <axes=[2,3], keep_aspect_ratio_policy="not_larger"> (x, , , size)',
    "antialias": 'y = Resize <mode="cubic", antialias=1> (x, , scales)',
    "factors": """s = Shape(x)  f = Cast <to=1> (s)  t = Min(s, three)  g = Cast <to=1> (t)
        k = Div(g, f)  y = Resize <mode="linear", antialias=1> (x, , k)""",
    "crop": "y = CenterCropPad <axes=[2,3]> (x, size)",
    "lp": "y = GlobalLpPool <p=3> (x)",
    "unpool": """v, i = MaxPool <kernel_shape=[2,2], strides=[2,2]> (x)  s = Shape(x)
        y = MaxUnpool <kernel_shape=[2,2], strides=[2,2]> (v, i, s)""",
    "warp": """s = Shape(x)  t = ReduceMean(x, last)  u = Mul(t, theta)  m = ReduceSum
        <keepdims=0> (u, one)  g = AffineGrid(m, s)  y = GridSample(x, g)""",
}


@pytest.mark.parametrize("name", FREE)
@pytest.mark.full
def test_sizes_stay_free(name, tmp_path):
    original = parse(
        f"(float[N,2,H,W] x) => (float[?,?,?,?] y) {{ {FREE[name]} }}",
        opset=20,
        w=normal(2, 3, 4, 4),
        b=normal(3),
        theta=normal(2, 3),
        size=[5, 7],
        one=[1],
        three=[3],
        last=[2, 3],
        scales=np.float32([1, 1, 0.6, 0.7]),
    )
    assert_round_trip(original, [{"x": IMAGE}, {"x": normal(2, 2, 5, 7)}], tmp_path)


@pytest.mark.full
def test_a_spectrogram_of_any_length(tmp_path):
    original = parse(
        """(float[N,T] x) => (float[N,?,8] y) { w = HannWindow(n)  s = STFT(x, step, w, n)
        e = ReduceSumSquare <axes=[3], keepdims=0> (s)  m = MelWeightMatrix(k, n, rate, low, high)
        y = MatMul(e, m) }""",
        n=128,
        step=32,
        k=8,
        rate=8000,
        low=np.float32(20),
        high=np.float32(3800),
    )
    feeds = [{"x": normal(1, 200) / 20}, {"x": normal(2, 300) / 20}]
    assert "(stft " in assert_round_trip(original, feeds, tmp_path).source


@needs_shared
def test_suppression_gives_true_shapes(tmp_path):
    case = SHARED / "onnx/cases/nms"
    feeds = [dict(np.load(case / f"inputs{n}.npz")) for n in ["", 2, 3]]
    model = assert_round_trip(onnx.load(case / "model.onnx"), feeds, tmp_path)
    for feed, n in zip(feeds, ["", 2, 3], strict=True):
        assert_array_equal(model(feed)["y"], np.load(case / f"expected{n}.npz")["y"], strict=True)


BOXES = np.float32([[0, 0, 1, 1], [0.1, 0.2, 0.9, 0.7], [-0.2, 0.3, 1.3, 0.5]])
CROPS = [IMAGE, BOXES, np.int32([0, 0, 0]), np.int32([3, 4])]
FUSED = [IMAGE, normal(3, 2, 3, 3), normal(3), normal(1, 3, 4, 6)]


@pytest.mark.parametrize(
    ("op_type", "inputs", "options"),
    [
        ("CropAndResize", CROPS, {"extrapolation_value": 3.0}),
        ("CropAndResize", CROPS, {"mode": "nearest"}),
        ("FusedConv", FUSED, {"activation": "Clip", "activation_params": [-1.0, 2.0]}),
        ("GridSample", [IMAGE, normal(1, 3, 3, 2)], {}),
        ("NhwcMaxPool", [(IMAGE * 40).astype("int8")], {"kernel_shape": [2, 2]}),
    ],
)
@pytest.mark.full
def test_onnxruntimes_own_operators(op_type, inputs, options, tmp_path):
    model, feed = one_node(op_type, inputs, **options)
    model.graph.node[0].domain = "com.microsoft"
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert_round_trip(model, [feed], tmp_path)


@pytest.mark.parametrize(("old", "new"), [(20, 6), (26, 64)])
def test_a_place_halfway_between_cells_is_a_tie(old, new):
    cells = np.arange(old, dtype="float32")
    exact = ((2 * np.arange(new) + 1) * old) // (2 * new)
    assert_array_equal(
        run("Resize", cells, None, None, [new], nearest_mode="round_prefer_ceil"), exact
    )


def test_a_flat_integer_image_stays_flat():
    flat = np.full((1, 1, 7, 9), 100, "uint8")
    assert (run("Resize", flat, None, None, [1, 1, 11, 13], mode="linear") == 100).all()


def test_an_antialiased_byte_image_is_onnxruntimes(rng):
    image = rng.integers(0, 256, (1, 3, 33, 47)).astype("uint8")
    model, feed = one_node(
        "Resize", [image, None, None, [1, 3, 20, 31]], 18, mode="cubic", antialias=1
    )
    assert_array_equal(backend.run_model(model, feed)[0], run_onnxruntime(model, feed)["out0"])


def test_patches_fold_on_three_axes():
    patches, expected = normal(2, 2, 2, 2, 2, 2, 3, 2), np.zeros((2, 2, 3, 4, 3))
    for i, j, k in np.ndindex(2, 2, 2):
        expected[:, :, i : i + 2, j : j + 3, k : k + 2] += patches[:, :, i, j, k]
    folded = run("Col2Im", patches.reshape(2, 16, 12), [3, 4, 3], [2, 2, 2], opset=18)
    assert_allclose(folded, expected, atol=1e-6)


def test_a_short_real_signal_drops_the_high_frequencies():
    spectrum = normal(2, 6, 2)
    expected = np.fft.irfft(spectrum[..., 0] + 1j * spectrum[..., 1], 4)
    assert_allclose(run("DFT", spectrum, 4, inverse=1, onesided=1)[..., 0], expected, atol=1e-6)


@pytest.mark.parametrize(
    "call",
    ["(lp-pool x 2 :p 3)", "(lp-pool x)", "(roi-pool x (tensor [[9.0 9.0 12.0 12.0]]) [0] 2)"],
)
@pytest.mark.full
def test_a_gradient_at_zero_is_zero(call, evaluate):
    slopes = evaluate(
        f"""(require eshkol/xla) (require eshkol/vision)
        (gradient (lambda (x) (sum {call})) (zeros [1 1 4 4]))"""
    )
    assert_array_equal(slopes.array, np.zeros((1, 1, 4, 4)))


@pytest.mark.full
def test_an_identity_grid_has_the_images_slopes(evaluate):
    slopes = evaluate(
        """(require eshkol/xla) (require eshkol/vision)
        (gradient (lambda (at) (sum (grid-sample (tensor [[[0.0 1.0 4.0]]]) at :align-corners #t)))
                  (tensor [[[-1.0] [0.0]]]))"""
    )
    assert_array_equal(np.ravel(slopes.array), [1, 3])


@pytest.mark.parametrize(
    ("op_type", "inputs", "options", "message"),
    [
        ("Resize", [IMAGE, None, [1.0, 1.0, 2.0, 2.0], [1, 2, 3, 3]], {}, "both scales and sizes"),
        ("Resize", [IMAGE, None, np.float32([1, 1, 0, 2])], {}, "positive scales"),
        ("Resize", [IMAGE > 0, None, [1.0, 1.0, 2.0, 2.0]], {"mode": "linear"}, "real numbers"),
        ("MaxUnpool", [IMAGE, np.full(IMAGE.shape, 999)], {"kernel_shape": [2, 2]}, "index 999"),
        ("RoiAlign", [IMAGE, BOXES, np.array([0, 0, 1])], {}, "image 1 is out of range"),
        ("RoiAlign", [IMAGE, BOXES * 1e9, np.array([0, 0, 0])], {}, "too large"),
        ("Col2Im", [normal(1, 4, 5), [4, 4], [2, 2]], {"opset": 18}, "numbers of patches"),
        ("DFT", [normal(1, 4, 3)], {}, "last axis of 1"),
        ("STFT", [normal(1, 4, 1), 1, None, 5], {}, "frame of 5 on a signal of 4"),
        ("MelWeightMatrix", [8, 64, 8000, 0.0, 5000.0], {}, "5000 hertz"),
    ],
)
def test_bad_input_gets_one_message(op_type, inputs, options, message):
    with pytest.raises(EshkolError, match=message):
        run(op_type, *inputs, **options)


def test_data_that_is_no_image_decodes_to_nothing():
    assert run("ImageDecoder", np.arange(40, dtype="uint8"), opset=20).shape == (0, 0, 3)


def test_decoding_without_pillow_says_what_to_install(monkeypatch, tmp_path):
    model, feed = one_node("ImageDecoder", [np.arange(40, dtype="uint8")], opset=20)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(EshkolError, match=r"eshkol-port\[images\]"):
        port(model, tmp_path)(feed)
