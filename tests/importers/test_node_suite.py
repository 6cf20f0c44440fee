"""The onnx library's node tests: values, the round trip, and gradients."""

import re

import jax
import pytest

from support import node_cases

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SHARDS = 16

# Their expected outputs are one draw of NumPy's generator.
RANDOM = re.compile(r"test_(bernoulli.*|training_dropout(_default)?(_mask)?)")
# ONNX Runtime passes these, but has no kernel for the random draw in their exports.
LOST_IN_ONNXRUNTIME = {"test_training_dropout_zero_ratio", "test_training_dropout_zero_ratio_mask"}


def cases(shard=0, shards=1):
    chosen = [case for name, case in node_cases.load().items() if not RANDOM.fullmatch(name)]
    return chosen[shard::shards]


def failures(check, chosen):
    found = {}
    for case in chosen:
        try:
            check(case)
        except Exception as error:
            found[case.name] = error
    jax.clear_caches()
    return found


def first_of_each_kind():
    """Return the first case for each operator and each set of attributes that it is given."""
    kinds = {}
    for case in cases():
        node, *others = case.model.graph.node
        if not others:
            kinds.setdefault((node.op_type, *sorted(each.name for each in node.attribute)), case)
    return list(kinds.values())


@pytest.mark.full
def test_only_the_cases_of_one_random_draw_are_left_out():
    assert len(node_cases.load()) - len(cases()) == 10


@pytest.mark.full
@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_case_passes_and_survives_the_round_trip(shard, tmp_path):
    def check(case):
        model = node_cases.check_values(case)
        if case.name not in LOST_IN_ONNXRUNTIME:
            node_cases.check_round_trip(case, model, tmp_path)

    assert failures(check, cases(shard, SHARDS)) == {}


def check_gradients(case):
    node_cases.check_gradients(case, node_cases.backend.prepare(case.model).model)


@pytest.mark.full
@pytest.mark.parametrize("shard", range(4))
def test_each_operator_has_the_gradient_of_differences(shard):
    assert failures(check_gradients, first_of_each_kind()[shard::4]) == {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", range(SHARDS))
def test_each_case_has_the_gradient_of_differences(shard):
    assert failures(check_gradients, cases(shard, SHARDS)) == {}
