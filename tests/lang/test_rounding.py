"""Float arithmetic gives IEEE's result, as NumPy does, however XLA would like to rewrite it."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_lang import ops

X = np.arange(1, 200, dtype="float32") * 41
K = np.float32(41)
MAGIC = np.float32(1.5 * 2**23)

DIVISIONS = {
    "interpreted": lambda x, k: ops.divide(x, k),
    "by a variable": lambda x, k: jax.jit(ops.divide)(x, k),
    "by a constant": lambda x, k: jax.jit(lambda x: ops.divide(x, k))(x),
    "by a column": lambda x, k: jax.jit(ops.divide)(np.stack([x, x]), np.stack([[k], [k]]))[0],
    "mapped": lambda x, k: jax.jit(jax.vmap(ops.divide, (0, None)))(x, k),
    "mapped over divisors": lambda x, k: jax.vmap(ops.divide, (None, 0))(x, np.stack([k, k]))[0],
    "differentiated": lambda x, k: jax.jit(lambda x: jax.vjp(ops.divide, x, k)[0])(x),
}


@pytest.mark.parametrize("way", DIVISIONS)
def test_division_is_rounded_correctly(way):
    assert_array_equal(DIVISIONS[way](X, np.asarray(K)), X / K, strict=True)


def test_division_has_its_gradient_where_both_operands_broadcast():
    a, b = np.float32([[1], [2]]), np.float32([3, 5, 7])
    slopes = jax.jit(jax.grad(lambda a, b: ops.divide(a, b).sum(), (0, 1)))(a, b)
    assert_allclose(slopes[0], np.full((2, 1), (1 / b).sum()), 1e-6)
    assert_allclose(slopes[1], -3 / b**2, 1e-6)


def test_arithmetic_on_tangents_can_be_transposed():
    def linear(t):
        return ops.divide(ops.multiply(t, 3), np.float32([[2, 4]]))

    (slope,) = jax.linear_transpose(linear, X[:1])(np.float32([[1, 1]]))
    assert slope.tolist() == [2.25]


def test_a_compiled_mean_is_rounded_correctly():
    assert jax.jit(ops.mean)(np.ones(41, "float32")) == 1


@pytest.mark.parametrize(
    "f",
    [
        lambda m, x: m.subtract(m.add(m.divide(x, 7), MAGIC), MAGIC),
        lambda m, x: m.divide(m.divide(x, x[::-1]), x),
        lambda m, x: m.divide(x, m.sqrt(x)),
        lambda m, x: m.multiply(m.multiply(x, 1e38), 1e-37),
        lambda m, x: m.log(m.exp(m.add(x, 100))),
    ],
    ids=["(x + c) - c", "a / b / c", "a / sqrt(b)", "x * c * d", "log(exp(x))"],
)
def test_compiled_arithmetic_is_not_regrouped(f):
    with np.errstate(over="ignore"):
        assert_array_equal(jax.jit(lambda x: f(ops, x))(X), f(np, X), strict=True)
