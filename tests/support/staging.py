"""Eshkol procedures as JAX compiles them, with no falling back to the interpreter."""

import jax
import numpy as np

from eshkol_lang import places
from eshkol_lang.data import Tensor
from eshkol_lang.evaluator import machine
from eshkol_lang.tensors import failures
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.points import is_numeric


def numbers(tree):
    leaves = trees.leaves(tree, is_numeric)
    return np.concatenate([np.ravel(getattr(x, "array", x)).astype(float) for x in leaves])


def _is_tensor(x):
    return isinstance(x, Tensor)


def _as_jax(procedure, point):
    def traced(arrays):
        with places.tracing("compiled", staged=True):
            given = trees.refill(point, _is_tensor, map(Tensor, arrays))
            result, failure = failures.collect(lambda: machine.call(procedure, given))
        return [getattr(x, "array", x) for x in trees.leaves(result, is_numeric)], failure

    return jax.jit(traced), [x.array for x in trees.leaves(point, _is_tensor)]


def compiled(procedure, point):
    """Return the leaves of the result, and the failure."""
    function, arrays = _as_jax(procedure, point)
    found, failure = function(arrays)
    return [*map(Tensor, found)], failure


def temporary_bytes(procedure, point):
    function, arrays = _as_jax(procedure, point)
    return function.lower(arrays).compile().memory_analysis().temp_size_in_bytes
