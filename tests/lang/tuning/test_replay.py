"""Tuned code gives what JAX gives op by op, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_lang import ops
from eshkol_lang.tuning.compiling import Compiled
from support.models import normal
from support.seeds import check_each

SEEDS = [
    pytest.param(range(12), id="sample"),
    pytest.param(range(12, 400), id="many", marks=pytest.mark.exhaustive),
]


def with_gradients(function):
    def both(*arrays):
        result, pull = jax.vjp(function, *arrays)
        factors = jnp.arange(result.size, dtype=result.dtype) % 7 - 3
        return result, *pull(factors.reshape(result.shape))

    return both


def assert_tuned_alike(function, arrays, reference=None):
    tuned = Compiled(with_gradients(function))(*arrays)
    with jax.enable_x64(True):
        exact = jax.jit(with_gradients(reference or function))(*(x.astype(float) for x in arrays))
    for ours, theirs in zip(tuned, map(np.asarray, exact), strict=True):
        assert ours.shape == theirs.shape
        assert_allclose(ours, theirs, atol=2e-5 * max(1, abs(theirs).max(initial=0)))


def random_program(random):
    """Its axes have few sizes, so that a mixed-up order would still fit. Its numbers are whole."""

    def sizes(count):
        return [*map(int, random.choice([1, 3, 3, 4], count))]

    arrays, steps = [normal(*sizes(4)).round()], []
    shape = arrays[0].shape

    def operand(shape):
        order = random.permutation(len(shape))
        position = len(arrays)
        arrays.append(normal(*(shape[n] for n in order), seed=position).round())
        return lambda given: given[position].transpose(np.argsort(order))

    def product():
        axes = [*map(int, random.permutation(len(shape)))]
        inner, batch = axes[: random.integers(1, 3)], axes[2 : 2 + random.integers(2)]
        kept = sizes(random.integers(0, 3) if len(shape) > 3 else 2)
        other = operand([shape[n] for n in inner + batch] + kept)
        theirs = range(len(inner)), range(len(inner), len(inner + batch))
        if random.integers(2):
            numbers = (inner, theirs[0]), (batch, theirs[1])
            return lambda x, given: lax.dot_general(x, other(given), numbers)
        numbers = (theirs[0], inner), (theirs[1], batch)
        return lambda x, given: lax.dot_general(other(given), x, numbers)

    def other_step():
        axis, order = int(random.integers(len(shape))), random.permutation(len(shape))
        other = operand([size if random.integers(3) else 1 for size in shape])
        gaps = [(1, 0, 1) if n == axis else (0, 0, 0) for n in range(len(shape))]
        return random.choice([
            lambda x, given: x.transpose(order) + other(given).transpose(order),
            lambda x, given: jnp.abs(other(given) * x),
            lambda x, given: x - lax.stop_gradient(x).max(axis, keepdims=True) * other(given),
            lambda x, given: jnp.expand_dims((x * other(given)).sum(axis), 0),
            lambda x, given: lax.pad(x, other(given).sum(), gaps),
            lambda x, given: lax.slice_in_dim(x + other(given), 0, None, 2, axis),
            lambda x, given: jnp.where(other(given) > 0, x, 1).reshape(x.shape[::-1]),
        ])  # fmt: skip

    for number in range(6):
        steps.append(product() if number % 3 == 0 else other_step())
        shape = jax.eval_shape(steps[-1], jax.ShapeDtypeStruct(shape, "float32"), arrays).shape
        if not shape:
            break

    def program(*given):
        x = given[0]
        for step in steps:
            x = step(x, given)
        return x

    return program, arrays


@pytest.mark.parametrize("seeds", SEEDS)
def test_random_programs_keep_their_values_and_gradients(seeds):
    check_each(seeds, lambda n: assert_tuned_alike(*random_program(np.random.default_rng(n))))


def check_convolution(seed):
    random = np.random.default_rng(seed)
    rank, groups = random.choice([1, 2, 2, 3]), int(random.choice([1, 1, 1, 2]))

    def each(*choices):
        return [*map(int, random.choice(choices, rank))]

    size = each(1) if seed % 3 == 0 else each(1, 2, 3)
    stride, dilation, pads = (
        each(1, 1, 2, 3),
        each(1, 1, 2),
        [*zip(each(0, 1), each(0, 2), strict=True)],
    )
    x = normal(random.choice([1, 2, 5]), groups * random.integers(1, 4), *each(5, 6, 9))
    weight = normal(random.choice([2, 4, 40]), x.shape[1] // groups, *size)
    settings = {"stride": stride, "padding": pads, "dilation": dilation, "groups": groups}
    assert_tuned_alike(
        lambda x, w: jnp.tanh(ops.conv(x, w, **settings) / 4),
        [x, weight],
        lambda x, w: jnp.tanh(
            lax.conv_general_dilated(x, w, stride, pads, None, dilation, None, groups) / 4
        ),
    )


@pytest.mark.parametrize("seeds", SEEDS)
def test_convolutions_keep_their_values_and_gradients(seeds):
    check_each(seeds, check_convolution)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 2, 1), (2, 2, 0), ([1, 3], [2, 1], 0)])
def test_a_pools_gradient_goes_to_the_first_of_equal_cells(size, stride, padding):
    x, weight = normal(2, 3, 7, 8).round(), normal(4, 3, 3, 3).round()

    @with_gradients
    def pooled(x, weight):
        hidden = ops.relu(ops.conv(x, weight))
        return ops.max_pool(hidden, size, stride=stride, padding=padding, ceil=True)

    for ours, theirs in zip(Compiled(pooled)(x, weight), pooled(x, weight), strict=True):
        assert_allclose(ours, theirs, atol=1e-5)


def test_what_is_not_finite_stays_where_it_was():
    x, weight = normal(4, 3), normal(3, 3)
    x[0, 0], x[1, 1] = np.nan, np.inf

    def layers(x):
        hidden = ops.relu(x @ weight)
        return hidden, hidden @ np.eye(3, dtype="float32")

    assert_allclose(Compiled(layers)(x)[0], np.maximum(x @ weight, 0), rtol=1e-5)


def test_a_custom_rule_holds_when_the_call_is_differentiated():
    doubled = jax.custom_jvp(lambda x: x @ x)
    doubled.defjvps(lambda slope, *_: 2 * slope)
    compiled, x = Compiled(lambda x: doubled(x).sum()), normal(3, 3)
    assert_allclose(compiled(x), (x @ x).sum(), rtol=1e-5)
    for gradient in (jax.grad(compiled), jax.jit(jax.grad(compiled))):
        assert_array_equal(gradient(x), np.full((3, 3), 2))
