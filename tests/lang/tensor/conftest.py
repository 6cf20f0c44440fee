import numpy as np
import pytest

from eshkol_lang.data import List, Tensor, Vector


def _as_numpy(value):
    if isinstance(value, Tensor):
        return np.asarray(value.array)
    if isinstance(value, List | Vector):
        return [_as_numpy(item) for item in getattr(value, "items", value)]
    return value


@pytest.fixture
def run(evaluate):
    """Evaluate text in which each keyword names a float64 tensor. Tensors come back as arrays."""

    def run(text, **arrays):
        definitions = "".join(
            f"(define {name} (reshape (tensor '({' '.join(map(repr, np.ravel(x).tolist()))})"
            f" :dtype 'f64) '({' '.join(map(str, np.shape(x)))})))"
            for name, x in arrays.items()
        )
        return _as_numpy(evaluate(definitions + text))

    return run


@pytest.fixture
def xla(run):
    return lambda text, **arrays: run(f"(require eshkol/xla) {text}", **arrays)
