"""When two gradients are the same."""

import numpy as np
from numpy.testing import assert_allclose

from eshkol_lang.data import Tensor
from eshkol_lang.transforms import trees
from support.staging import numbers


def layout(tree):
    return [
        (x.array.dtype, x.array.shape) if isinstance(x, Tensor) else type(x)
        for x in trees.walk(tree)
    ]


def assert_same(ours, theirs, equal_nan=False):
    assert layout(ours) == layout(theirs)
    ours, theirs = numbers(ours), numbers(theirs)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
    assert_allclose(ours, theirs, rtol=0, atol=1e-9 * scale, equal_nan=equal_nan)
