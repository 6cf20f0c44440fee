"""The onnx library's node tests, as checks of values, exports and gradients."""

import functools
import warnings
from dataclasses import replace

import jax
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_equal
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from eshkol_import_onnx import backend, runtime
from eshkol_port.verification.cases import are_finite
from eshkol_port.verification.flattening import as_flat
from eshkol_port.verification.runs import Runs


@functools.cache
def load():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def data_sets(case):
    """Yield each set of inputs, by name, with the outputs that it should give."""
    stored = {tensor.name for tensor in case.model.graph.initializer}
    names = [each.name for each in case.model.graph.input if each.name not in stored]
    for inputs, outputs in case.data_sets:
        yield dict(zip(names, map(_plain, inputs), strict=False)), _plain(list(outputs))


def _plain(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def assert_similar(actual, expected, case):
    """The suite's own comparison, which here also takes the shapes of a sequence's tensors."""
    if expected is None:
        assert actual is None
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        for ours, theirs in zip(actual, expected, strict=True):
            assert_similar(ours, theirs, case)
    elif expected.dtype == object:
        assert_equal(actual.shape, expected.shape)
        assert actual.tolist() == expected.tolist()
    else:
        assert_equal((actual.dtype, actual.shape), (expected.dtype, expected.shape))
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        wide = "float32" if expected.dtype.kind == "V" else expected.dtype
        assert_allclose(actual.astype(wide), expected.astype(wide), rtol, case.atol)


def check_values(case):
    """Return the port, having checked it through the backend."""
    prepared = backend.prepare(case.model)
    for inputs, expected in data_sets(case):
        assert_similar(list(prepared.run(list(inputs.values()))), expected, case)
    return prepared.model


def _check_in_onnxruntime(proto, case):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    for inputs, expected in data_sets(case):
        assert_similar(list(runtime.run(session, inputs).values()), expected, case)


def _passes_in_onnxruntime(proto, case):
    try:
        _check_in_onnxruntime(proto, case)
    except Exception:
        return False
    return True


def check_round_trip(case, model, folder):
    """Return the export's judge: ONNX Runtime if that passes the original, else onnx.reference."""
    model.export(folder / "export.onnx", force=True)
    exported = onnx.load(folder / "export.onnx")
    onnx.checker.check_model(exported, full_check=True)
    if _passes_in_onnxruntime(case.model, case):
        _check_in_onnxruntime(exported, case)
        return "onnxruntime"
    evaluator = ReferenceEvaluator(exported)
    for inputs, expected in data_sets(case):
        with np.errstate(all="ignore"):
            assert_similar(_plain(evaluator.run(None, inputs)), expected, case)
    return "onnx.reference"


def check_gradients(case, model):
    """Compare reverse mode with differences in float64. Return whether there was a slope."""
    random = np.random.default_rng(0)
    with jax.enable_x64(True):
        runs = Runs(*as_flat(model, next(data_sets(case))[0]))
        point = _off_kinks(runs, random)
        factors = {
            name: np.where(np.isfinite(y), random.normal(size=y.shape), 0)
            for name, y in runs.outputs(point).items()
            if y.dtype == float
        }
        if not (runs.keys and factors):
            return False

        def total(key, x):
            outputs = runs.outputs({**point, key: np.asarray(x)})
            return sum((np.where(f, outputs[name], 0) * f).sum() for name, f in factors.items())

        gradients, slopes = runs.gradients(point, factors), []
        for key in runs.keys:
            x = point[key]
            step = 1e-6 * random.normal(size=x.shape) * (abs(x) + 1e-2)
            expected = (total(key, x + step) - total(key, x - step)) / 2
            rounding = 1e-13 * (1 + abs(total(key, x)))
            slopes.append(np.sum(gradients[key] * step))
            if not np.isclose(slopes[-1], expected, 1e-5, rounding):
                # At 10,000 the step is 0.01. Richardson's rule takes out its second-order error.
                half = total(key, x + step / 2) - total(key, x - step / 2)
                expected = (4 * half - expected) / 3
            assert_allclose(slopes[-1], expected, 1e-5, rounding, equal_nan=False, err_msg=key.name)
    return any(slopes)


def _off_kinks(runs, random):
    """Many cases sit on a kink, a tie or an infinity. Move up, or down if the domain ends there."""
    for way in (1, -1):
        point = dict(runs.point)
        for key in runs.keys:
            x = np.asarray(point[key], float)
            x = np.where(np.isfinite(x), x, random.normal(size=x.shape))
            # Each has a stratum of its own. Two that stayed nearly tied would spoil a difference.
            strata = random.permutation(x.size).reshape(x.shape) + random.uniform(0, 0.5, x.shape)
            shares = 1e-3 + 4e-3 * strata / max(x.size, 1)
            point[key] = np.asarray(x + shares * (way * x + (x == 0)))
        if are_finite(runs.outputs(point)):
            break
    return point


def in_floats(case):
    """Return a case whose integer data are floats, if its one operator takes those too."""
    (model := onnx.ModelProto()).CopyFrom(case.model)
    node, *others = model.graph.node
    if others or node.domain or not node.input or len(node.input) != len(model.graph.input):
        return case
    if node.op_type == "BitCast":  # Its integers are bits.
        return case
    formal = onnx.defs.get_schema(node.op_type, model.opset_import[0].version).inputs
    inputs = list(next(data_sets(case))[0].values())
    for position, value in enumerate(model.graph.input):
        parameter, x = formal[min(position, len(formal) - 1)], inputs[position]
        is_data = parameter.type_str == formal[0].type_str and "tensor(float)" in parameter.types
        if is_data and isinstance(x, np.ndarray) and x.dtype.kind in "iu":
            value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
            inputs[position] = x.astype("float32")
    return replace(case, model=model, data_sets=[(inputs, [])])
