"""The onnx library's node tests, as checks of values, exports and gradients."""

import functools
import warnings

import jax
import numpy as np
import onnx
import onnxruntime
from numpy.testing import assert_allclose, assert_equal
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator

from eshkol_import_onnx import backend, runtime
from eshkol_lang.tensors import dtypes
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
    """Compare reverse mode with differences in float64. Return whether there was a slope.

    The inputs are moved a little first, because many cases sit on a kink or a tie.
    """
    inputs, _ = next(data_sets(case))
    random = np.random.default_rng(0)
    with jax.enable_x64(True):
        runs = Runs(model, inputs)
        moved = {key: _off_kinks(np.asarray(runs.point[key]), random) for key in runs.keys}
        point = {**runs.point, **moved}
        factors = {
            name: np.where(np.isfinite(y), random.normal(size=y.shape), 0)
            for name, y in runs.outputs(point).items()
            if isinstance(y, np.ndarray) and dtypes.is_float(y.dtype)
        }
        if not (moved and factors):
            return False

        def total(key, x):
            outputs = runs.outputs({**point, key: x})
            return sum((np.where(f, outputs[name], 0) * f).sum() for name, f in factors.items())

        gradients, slopes = runs.gradients(point, factors), []
        for key, x in moved.items():
            step = 1e-6 * random.normal(size=x.shape) * np.where(np.isfinite(x), abs(x) + 1e-2, 0)
            expected = (total(key, x + step) - total(key, x - step)) / 2
            rounding = 1e-13 * (1 + abs(total(key, x)))
            slopes.append(np.sum(np.where(step, gradients[key], 0) * step))
            assert_allclose(slopes[-1], expected, 1e-5, rounding, equal_nan=False, err_msg=key.name)
    return any(slopes)


def _off_kinks(x, random):
    return x * random.uniform(0.99, 1, x.shape) + random.uniform(1e-3, 2e-3, x.shape) * (x == 0)
