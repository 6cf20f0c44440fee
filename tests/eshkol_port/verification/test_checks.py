import json

import numpy as np
import onnx
import pytest

from eshkol_port import EshkolError, import_model, load, verify
from support.models import edit, normal, parse, port

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def statuses(report, kind):
    return {check.name: check.status for check in report.checks if check.kind == kind}


def layer(tmp_path, last="Tanh(h)"):
    text = f"(float[n, 3] x) => (float[n, 2] y) {{h = MatMul(x, w)  y = {last}}}"
    return port(parse(text, w=normal(3, 2)), tmp_path)


def test_a_correct_transformer_passes_with_every_weight_checked(tiny):
    report = verify(load(tiny), gradients=True)
    assert report.passed
    assert len({check.case for check in report.checks}) == 3
    assert list(statuses(report, "gradient").values()) == ["pass"] * 36


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("(gelu ", "(relu "),
        ("-10000.0", "0.0"),
        ("p.norm)", "p.norm :eps 1e-2)"),
        ("(linear x p.key)", "(linear x p.query)"),
        ("(gather x 0 :axis 1)", "x"),
        ("[batch sequence 32])]", "[2 16 32])]"),
    ],
)
def test_a_wrong_port_fails(old, new, tiny):
    edit(tiny, old, new)
    assert "fail" in {check.status for check in verify(load(tiny)).checks}


def test_small_outputs_are_held_to_their_own_size(tmp_path):
    port(parse("(float[4] x) => (float[4] y) <float k = {1e-7}> {y = Mul(x, k)}"), tmp_path)
    edit(tmp_path / "port", "1e-7", "1.01e-7")
    assert not verify(load(tmp_path / "port"))


def test_a_masks_huge_values_do_not_hide_an_error_elsewhere(tmp_path):
    text = """(float[9] x) => (float[9] y) <float low = {-1e30}, float zero = {0}> {
                kept = Greater(x, zero)  t = Tanh(x)  y = Where(kept, t, low) }"""
    assert verify(port(parse(text), tmp_path), gradients=True)
    edit(tmp_path / "port", "tanh", "sin")
    assert not verify(load(tmp_path / "port"))


@pytest.mark.parametrize(
    "added",
    [
        [0, 0, 0, 0, -1e4, -1e4, -1e4, -1e4],
        [0, 0, -1e9, -1e9, -1e9, -2e9, -2e9, -3e9],
        [0, 0, 0, 0, 0, 0, 3e4, 1e7],
        [0, 1e9, 1e9, 1e9, 1e9, 1e9, 1e9, 1e9],
    ],
    ids=["added mask", "stacked masks", "outliers", "positive filler"],
)
def test_huge_elements_do_not_hide_an_error_in_the_others(added, tmp_path):
    text = "(float[n, 8] x) => (float[n, 8] y) {t = Tanh(x)  y = Add(t, added)}"
    assert verify(port(parse(text, added=np.float32(added)), tmp_path))
    edit(tmp_path / "port", "(tanh x)", "(* 1.002 (tanh x))")
    assert not verify(load(tmp_path / "port"))


@pytest.mark.parametrize("last", ["Sigmoid", "Softmax", "LogSoftmax"])
def test_a_confident_classifier_is_not_held_to_its_rounding_errors(last, tmp_path):
    model = port(parse(f"(float[n, 2] x) => (float[n, 2] y) {{y = {last}(x)}}"), tmp_path)
    assert verify(model, inputs={"x": [[-14, 0], [-15, -30], [2, -13], [-16, -31.5]]})


def test_an_edit_cannot_loosen_its_own_tolerance(tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "(linear x p.w)", "(cast (cast (linear x p.w) bf16) f32)")
    report = verify(load(tmp_path / "port"))
    assert not report
    assert {check.tolerance for check in report.checks} == {4e-5}


def test_each_output_has_the_tolerance_of_the_types_that_it_passes_through(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y, float16[n, 3] half, float[n, 3] back) {
                gain = Cast<to = 1>(stored)  y = Mul(x, gain)
                half = Cast<to = 10>(y)  back = Cast<to = 1>(half) }"""
    report = verify(port(parse(text, stored=normal(3, dtype="float16")), tmp_path))
    assert {c.name: c.tolerance for c in report.checks} == {"y": 4e-5, "half": 1e-2, "back": 1e-2}


def test_a_generated_image_is_no_smaller_than_a_pooling_window(tmp_path):
    text = """(float[b, 1, h, w] x) => (float[b, 1, ?, ?] y) {
                y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x) }"""
    report = verify(port(parse(text), tmp_path))
    assert [check.status for check in report.checks] == ["pass"] * 3


@pytest.mark.parametrize(
    "wrong", ["(stop-gradient p.w)", "(+ (* 0.999 p.w) (stop-gradient (* 0.001 p.w)))"]
)
def test_a_wrong_gradient_fails_though_the_values_agree(wrong, tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "p.w", wrong)
    report = verify(load(tmp_path / "port"), gradients=True)
    assert statuses(report, "value") == {"y": "pass"}
    assert statuses(report, "gradient") == {"w": "fail", "x": "pass"}


def test_a_nan_gradient_fails(tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "p.w", "(+ p.w (sqrt (* 0 p.w)))")
    report = verify(load(tmp_path / "port"), gradients=True)
    assert [check.note for check in report.checks if check.name == "w"] == [
        "its gradient is not finite"
    ]


def test_on_a_kink_a_right_gradient_passes_and_a_cut_one_fails(tmp_path):
    def found(model):
        inputs = {"x": [[0, 0, 0], [1, 2, 3], [0, 0, 0], [0, 0, 0]]}
        reports = (verify(model, inputs=inputs, gradients=True, seed=n) for n in range(8))
        return {statuses(report, "gradient")["x"] for report in reports}

    assert found(layer(tmp_path, "Relu(h)")) == {"pass"}
    edit(tmp_path / "port", "(linear x", "(linear (stop-gradient x)")
    assert found(load(tmp_path / "port")) == {"fail"}


def test_a_slope_that_only_forward_mode_loses_is_traced(tmp_path):
    layer(tmp_path, "Relu(h)")
    edit(tmp_path / "port", "(relu ", "((lambda (h) (sqrt (* (relu h) (relu h)))) ")
    (fault,) = verify(load(tmp_path / "port"), gradients=True).faults
    assert fault.cause.startswith("sqrt has no finite slope")


def test_digits_that_only_the_port_loses_are_no_excuse(tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "(linear x", "(linear (- (relu (+ x 1e7)) 1e7)")
    report = verify(load(tmp_path / "port"))
    assert (report.verdict, report.faults[0].cause.startswith("precision")) == ("fail", True)


def test_a_tolerance_above_one_can_still_be_missed(tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "(tanh ", "((lambda (h) (* -9 (tanh h))) ")
    assert [verify(load(tmp_path / "port"), tolerance=n).passed for n in (2, 20)] == [False, True]


def test_a_window_that_no_image_fits_is_the_ports_fault(tmp_path):
    text = "(float[b, 1, 4, 4] x) => (float[b, 1, 2, 2] y) {y = MaxPool<kernel_shape = [3, 3]>(x)}"
    port(parse(text), tmp_path)
    edit(tmp_path / "port", "(max-pool x 3", "(max-pool x 9")
    assert "max-pool" in verify(load(tmp_path / "port")).faults[0].excerpt


@pytest.mark.parametrize("body", ["z = Sub(x, x)  y = Div(z, z)", "y = Sub(x, x)"])
def test_nan_or_zeros_on_both_sides_is_no_pass(body, tmp_path):
    report = verify(port(parse(f"(float[3] x) => (float[3] y) {{{body}}}"), tmp_path))
    assert statuses(report, "value") == {"y": "not checked"}
    assert json.loads(report.to_json())["passed"] is False


def test_inputs_move_into_the_domain_of_a_logarithm(tmp_path):
    assert verify(port(parse("(float[n, 9] x) => (float[n, 9] y) {y = Log(x)}"), tmp_path))


def test_free_channels_get_the_size_that_the_weights_need(tmp_path):
    text = "(float[b, c, h, w] x) => (float[b, 2, ?, ?] y) {y = Conv(x, k)}"
    report = verify(port(parse(text, k=normal(2, 3, 9, 9)), tmp_path))
    assert report.passed
    assert all("c=3" in check.case for check in report.checks)


def test_the_original_must_be_the_file_that_was_imported(tmp_path):
    model = layer(tmp_path)
    other = parse("(float[n, 3] x) => (float[n, 2] y) {y = MatMul(x, w)}", w=np.ones((3, 2), "f"))
    onnx.save(other, tmp_path / "model.onnx")
    with pytest.raises(EshkolError, match="SHA-256"):
        verify(model)
    assert not verify(model, tmp_path / "model.onnx")
    (tmp_path / "model.onnx").unlink()
    with pytest.raises(EshkolError, match="--against"):
        verify(model)


def test_so_must_its_external_data(tmp_path):
    original = parse("(float[n, 3] x) => (float[n, 2] y) {y = MatMul(x, w)}", w=normal(3, 2))
    options = {"save_as_external_data": True, "location": "w.bin", "size_threshold": 0}
    onnx.save(original, tmp_path / "model.onnx", **options)
    import_model(tmp_path / "model.onnx").save(tmp_path / "port")
    assert verify(load(tmp_path / "port"))
    (tmp_path / "w.bin").write_bytes(bytes(24))
    with pytest.raises(EshkolError, match=r"w.bin is not the file that was imported"):
        verify(load(tmp_path / "port"))


CANCELLING = """(float[n, 64] x) => (float[n, 4] y) {
    a = MatMul(x, big)  b = MatMul(x, near)  y = Sub(a, b) }"""


def cancelling(tmp_path, gap):
    big = normal(64, 4)
    return port(parse(CANCELLING, big=big, near=big + gap * normal(64, 4, seed=1)), tmp_path)


def reversed_sums(folder):
    edit(folder / "port", "(linear x p.big)", "(linear (flip x 1) (flip p.big 0))")
    return load(folder / "port")


def test_the_tolerance_grows_with_the_models_own_rounding_error(tmp_path):
    cancelling(tmp_path, 1e-3)
    model = reversed_sums(tmp_path)
    report = verify(model)
    assert (report.verdict, report.checks[0].error > 4e-5) == ("pass", True)
    assert not verify(model, tolerance=4e-5)
    edit(tmp_path / "port", "(flip x 1)", "(* 1.0001 (flip x 1))")
    assert verify(load(tmp_path / "port")).verdict == "fail"


def test_an_output_that_is_all_rounding_is_not_verified(tmp_path):
    cancelling(tmp_path, 1e-6)
    assert verify(reversed_sums(tmp_path), inputs={"x": normal(9, 64)}).verdict == "not verified"


def test_an_empty_output_is_no_plain_pass(tmp_path):
    text = "(float[n, 3] x, float[m] e) => (float[n, 3] y, float[m] z) {y = Tanh(x)  z = Tanh(e)}"
    model = port(parse(text), tmp_path)
    assert verify(model, inputs={"x": normal(2, 3), "e": normal(0)}).verdict == "partial"
    assert verify(model, inputs={"x": normal(0, 3), "e": normal(0)}).verdict == "not verified"


def test_a_reference_that_cannot_run_is_refused(tmp_path, cli):
    layer(tmp_path)
    onnx.save(parse("(float[n, 3] x) => (float[n, 2] y) {y = Unheard(x)}"), "other.onnx")
    outcome = cli("verify port --against other.onnx --gradients")
    assert (outcome.status, outcome.out, "cannot load" in outcome.err) == (2, "", True)


def test_a_size_that_an_edit_fixed_is_reported(tmp_path):
    layer(tmp_path)
    edit(tmp_path / "port", "[n 3]", "[2 3]")
    assert "fixes axis 0 of x at 2" in verify(load(tmp_path / "port")).notes[0]
