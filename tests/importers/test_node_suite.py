"""The onnx library's node tests: values, the round trip, and gradients."""

import re
from dataclasses import replace

import jax
import onnx
import pytest

from eshkol_onnx_ops import manual, schemas
from eshkol_port import EshkolError
from support import node_cases

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SHARDS = 16

# Their expected outputs are one draw of NumPy's generator.
RANDOM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")
REFUSED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
# ONNX Runtime passes these. It has no kernel for the random draw in the exports of the first two,
# and rounds one element of the last to the next float16.
LOST_IN_ONNXRUNTIME = {
    "test_training_dropout_zero_ratio",
    "test_training_dropout_zero_ratio_mask",
    "test_attention_4d_causal_fp16_expanded",
}
# They expect NumPy's rounding error, 1.9e-7 where the answer is 0, within 1e-7. With newer JAX and
# NumPy, the two make that error in other places.
ROUNDED_OTHERWISE = ("test_dft_inverse", "test_dft_inverse_opset19") * (
    jax.__version_info__ >= (0, 11)
)
# Their cases have no float input for a gradient to reach.
WITHOUT_FLOATS = {"If", "SequenceInsert"}
# All their cases get axes at run time, which needs opset 18. The docs are of fixed axes.
WITH_FREE_AXES = {"ReduceL2", "ReduceLogSumExp", "ReduceMean"}


def cases(shard=0, shards=1):
    names = (name for name in node_cases.load() if name != REFUSED and not RANDOM.fullmatch(name))
    return [node_cases.load()[name] for name in names][shard::shards]


def failures(check, chosen):
    found = {}
    for case in chosen:
        try:
            check(case)
        except Exception as error:
            found[case.name] = error
    jax.clear_caches()
    return found


def by_operator():
    """Return each operator's first case for each set of attributes and count of inputs."""
    found = {}
    for case in cases():
        node, *others = case.model.graph.node
        if not others and "expanded" not in case.name:
            kinds = found.setdefault(schemas.full_name(node.domain, node.op_type), {})
            kinds.setdefault((len(node.input), *(each.name for each in node.attribute)), case)
    return [(operator, list(kinds.values())) for operator, kinds in found.items()]


@pytest.mark.full
def test_all_that_is_left_out_is_ten_random_draws_and_a_refusal():
    assert len(node_cases.load()) - len(cases()) == 11
    with pytest.raises(EshkolError, match="dilated window that overhangs"):
        node_cases.check_values(node_cases.load()[REFUSED])


@pytest.mark.full
@pytest.mark.parametrize(
    "shard", [pytest.param(n, marks=[pytest.mark.exhaustive] * (n % 4 > 0)) for n in range(SHARDS)]
)
def test_each_case_passes_and_survives_the_round_trip(shard, tmp_path):
    def check(case):
        model = node_cases.check_values(case)
        if case.name not in LOST_IN_ONNXRUNTIME:
            node_cases.check_round_trip(case, model, tmp_path)

    chosen = (case for case in cases(shard, SHARDS) if case.name not in ROUNDED_OTHERWISE)
    assert failures(check, chosen) == {}


def check_gradients(case):
    case = node_cases.in_floats(case)
    return node_cases.check_gradients(case, node_cases.backend.prepare(case.model).model)


@pytest.mark.full
@pytest.mark.parametrize(
    "shard", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in (1, 2, 3))]
)
def test_each_operator_has_the_gradient_and_the_first_opset_that_the_docs_say(shard, tmp_path):
    wrong = {}
    for operator, chosen in by_operator()[shard::4]:
        has_slope = any(list(map(check_gradients, chosen)))
        if has_slope != (manual.gradient(operator) == "yes") and operator not in WITHOUT_FLOATS:
            wrong[operator] = "gradient"
        if operator in WITH_FREE_AXES:
            chosen = list(map(with_fixed_axes, chosen))
        if min(first_opset(case, tmp_path) for case in chosen) != manual.first_export(operator):
            wrong[operator] = "export"
    assert wrong == {}


def with_fixed_axes(case):
    (model := onnx.ModelProto()).CopyFrom(case.model)
    axes = next(node_cases.data_sets(case))[0]["axes"]
    model.graph.initializer.append(onnx.numpy_helper.from_array(axes, "axes"))
    return replace(case, model=model)


def first_opset(case, folder):
    model, opset = node_cases.backend.prepare(case.model).model, 17
    while True:
        try:
            model.export(folder / "export.onnx", opset=opset, force=True)
        except EshkolError as refusal:
            opset = int(re.fullmatch(r"export with --opset (\d+)", refusal.hint)[1])
        else:
            return opset


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_case_has_the_gradient_of_differences(shard):
    assert failures(check_gradients, cases(shard, SHARDS)) == {}
