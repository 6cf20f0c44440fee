"""`reverse-mode` on each of ONNX's node cases, judged by `gradient`."""

import jax
import pytest

from eshkol_lang.data import Tensor, make_list
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.procedures import Primitive, boxed
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import trees
from eshkol_port.model.inputs import prepare
from eshkol_port.procedures.models import as_procedure
from support import node_cases
from support.gradients import assert_same
from support.staging import numbers

pytestmark = pytest.mark.usefixtures("quickly_compiled")

TOTALLED = """
(lambda (float-tensor? f)
  (lambda (xs)
    (for/fold ([total 0.0]) ([y (filter float-tensor? (tree-leaves (f xs)))])
      (let ([y (reshape (cast y f64) [-1])])
        (+ total (sum (* (where (finite? y) y 0) (cos (arange (shape y 0) :dtype f64)))))))))
"""
WAYS = """
(map (lambda (grad) (lambda (f x) (with-handler (seeded 0) (grad f x)))) [gradient reverse-mode])
"""


def is_float_tensor(x):
    return isinstance(x, Tensor) and dtypes.is_float(x.array.dtype)


def check_node(case, totalled, ways):
    """Return whether the case has a slope."""
    case = node_cases.in_floats(case)
    model = node_cases.backend.prepare(case.model).model
    arrays = prepare(model._program.inputs, next(node_cases.data_sets(case))[0])
    with dtypes.widened():
        given = make_list([False if x is None else boxed(x) for x in arrays.values()])
        leaves = trees.leaves(given, is_float_tensor)
        if not leaves:
            return False
        point = make_list([Tensor(x.array.astype(dtypes.in_effect(x.array.dtype))) for x in leaves])
        forward = as_procedure(model)

        def call(xs):
            return machine.call(forward, *trees.refill(given, is_float_tensor, xs))

        loss = machine.call(totalled, Primitive("test", is_float_tensor), Primitive("model", call))
        try:
            expected = machine.call(ways[0], loss, point)
        except EshkolError as refusal:
            with pytest.raises(EshkolError, match=refusal.code):
                machine.call(ways[1], loss, point)
            return False
        assert_same(machine.call(ways[1], loss, point), expected, equal_nan=True)
    return numbers(expected).any()


def node_failures(run, chosen):
    totalled, ways, found, slopes = run(TOTALLED), [*run(WAYS)], {}, 0
    for case in chosen:
        try:
            slopes += check_node(case, totalled, ways)
        except Exception as error:
            found[case.name] = error
    assert slopes > len(chosen) / 4
    jax.clear_caches()
    return found


@pytest.mark.exhaustive
@pytest.mark.parametrize("shard", range(16))
def test_every_node_case_of_onnx_has_the_gradient_of_jax(shard, run):
    chosen = [
        case
        for name, case in node_cases.load().items()
        if "expanded" not in name and "dilations_large_count_include_pad_is_1_ceil" not in name
    ]
    assert node_failures(run, chosen[shard::16]) == {}
