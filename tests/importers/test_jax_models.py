"""Flax modules and JAX functions, judged by themselves and by ONNX Runtime."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_port import EshkolError, import_model, verify
from support import flax_models as zoo
from support.flax_models import floats, nnx, tokens
from support.ports import assert_faithful

pytestmark = pytest.mark.usefixtures("quickly_compiled")
full, exhaustive = pytest.mark.full, pytest.mark.exhaustive


def first_output(thing, inputs):
    if isinstance(thing, tuple):
        return thing[0].apply(thing[1], **inputs)
    (copy := nnx.clone(thing)).eval()
    return jax.tree.leaves(copy(**inputs))[0]


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        (zoo.Mlp, ["(relu (linear x p.hidden.kernel p.hidden.bias))"]),
        pytest.param(
            zoo.Cnn,
            ["(batch-norm", "(max-pool", "(avg-pool", "(log-softmax", "norm.var :role statistic"],
            marks=full,
        ),
        pytest.param(
            zoo.Transformer,
            [":causal #t", "(layer-norm", "(rms-norm", "(gelu", "(fold"],
            marks=full,
        ),
        pytest.param(zoo.LinenCnn, ["(conv", "BatchNorm_0.mean :role statistic"], marks=exhaustive),
        pytest.param(zoo.Recurrent, ["(scan", "sequence_length"], marks=exhaustive),
        pytest.param(
            zoo.LinenEncoder, ["(attention", "(gelu", "x p.LinenLayer)"], marks=exhaustive
        ),
        pytest.param(zoo.LinenGru, ["(scan", "sequence_length"], marks=exhaustive),
    ],
)
def test_a_flax_module_ports_verifies_and_exports(kind, words, tmp_path):
    module, others = zoo.build(kind), zoo.INPUTS[kind](3, 9)
    model = import_model(module, inputs=zoo.INPUTS[kind](1, 5))
    assert [word for word in words if word not in model.source] == []
    assert model.source.count("(permute") <= 1 + (kind is zoo.LinenCnn)
    assert not model._notes
    assert_faithful(model, module, others, first_output(module, others), tmp_path)


def test_the_module_is_left_as_it_was():
    class Counting(zoo.Mlp):
        def __init__(self, rngs):
            super().__init__(rngs)
            self.calls = nnx.Variable(jnp.zeros(()))

        def __call__(self, x):
            self.calls[...] += 1
            return super().__call__(x)

    module = Counting(nnx.Rngs(0))
    model = import_model(module, inputs=(floats(2, 6),))
    assert (module.calls[...], module.dropout.deterministic) == (0, False)
    assert "assigns to calls" in model._notes[0]


def test_a_bound_linen_module_keeps_its_names_and_roles():
    module, x = linen.BatchNorm(use_running_average=True), floats(2, 3)
    model = import_model(module.bind(zoo.shaken(module.init(jax.random.key(0), x))), inputs=x)
    assert model._roles == {
        "scale": "trained",
        "bias": "trained",
        "mean": "statistic",
        "var": "statistic",
    }
    assert model._provenance.weights["mean"].name == "batch_stats.mean"


def test_weights_that_are_each_others_transpose_stay_apart():
    params = {"encode": floats(6, 4), "decode": floats(6, 4).T.copy()}
    model = import_model((lambda p, x: x @ p["encode"] @ p["decode"], params), inputs=floats(2, 6))
    assert model.params.keys() == params.keys()


@pytest.mark.parametrize("test", [lambda size: size == 5, lambda size: size > 3])
def test_a_size_that_the_code_tests_is_fixed(test):
    model = import_model(lambda x: x * 2 if test(x.shape[1]) else x, inputs=tokens(2, 5))
    assert model._notes[0].startswith("axis 1 of x is fixed at 5")
    assert_array_equal(model({"x": tokens(4, 5)})["output"], tokens(4, 5) * 2)
    with pytest.raises(EshkolError, match="the input x"):
        model({"x": tokens(2, 3)})


def test_a_trace_that_holds_up_to_a_size_refuses_more():
    def scaled(table, x):
        return x * table.sum() if x.shape[1] <= 8 else x

    model = import_model((scaled, floats(8)), inputs=floats(2, 5))
    assert_allclose(model({"x": floats(3, 8)})["output"], scaled(floats(8), floats(3, 8)), 1e-5)
    with pytest.raises(EshkolError, match="sequence_length is over 8"):
        model({"x": floats(2, 9)})


@pytest.mark.parametrize(
    ("thing", "inputs", "message"),
    [
        (jnp.fft.rfft, (floats(2, 4),), "the primitive fft is not supported"),
        (lambda x: x + jax.random.normal(jax.random.key(0)), floats(2), "random_bits"),
        (lambda x: np.sin(x), floats(2), "TracerArrayConversionError"),
        (lambda x: None, floats(2), "returns no array"),
        (jnp.sin, None, "sample inputs are needed"),
        (jnp.sin, floats(0, 2), "is empty"),
        (jnp.sin, ("text",), "must hold numbers"),
        (lambda ids, mask: ids, {"ids": tokens(2), "maks": tokens(2)}, "has no input maks"),
        (linen.Dense(2), floats(2), "not bound"),
        (3, None, "must be a path, a module or a function"),
    ],
)
def test_what_cannot_be_ported_is_refused(thing, inputs, message):
    with pytest.raises(EshkolError, match=message):
        import_model(thing, inputs=inputs)


def test_a_custom_gradient_is_noted():
    @jax.custom_jvp
    def rounded(x):
        return jnp.round(x)

    rounded.defjvp(lambda xs, slopes: (rounded(*xs), *slopes))
    assert "custom gradient of rounded" in import_model(rounded, inputs=np.float32(0.3))._notes[0]


def test_the_command_ports_an_object_in_a_file(cli):
    Path("net.py").write_text("import jax\nnet = (lambda w, x: x @ w), jax.numpy.eye(3) / 3\n")
    np.savez("in.npz", x=floats(2, 3), target=tokens(2))
    assert "--inputs IN.npz" in cli("import net.py:net -o port").err
    assert "--against net.py:net" in cli("import net.py:net --inputs in.npz -o port").err
    assert cli("verify port --against net.py:net").status == 0
    assert cli("export port -o port.onnx").status == 0


X, ROWS = floats(3, 5, 6), tokens(3, 5) % 5
FUNCTIONS = {
    "slices": lambda x, i: (x[:, 1:], x[:, :-1], x[..., ::2], x[:, ::-1], x[:, -2:], x[0]),
    "take": lambda x, i: (
        jnp.take_along_axis(x, i[..., None] - 2, -1),
        jnp.take(x, i * 3 - 2, 2, mode="clip"),
        x[:, :, i[0] - 1],
    ),
    "scatter": lambda x, i: (x.at[:, 0].set(1.0), x.at[:, :, i[0]].add(2.0)),
    "windows": lambda x, i: (
        lax.dynamic_slice_in_dim(x, i[0, 0] + 4, 3, 2),
        lax.dynamic_update_slice(x, x[:, :2, :2] * 2, (0, i[0, 0], i[0, 1])),
    ),
    "statistics": lambda x, i: (x.var(1), x.std(-1, ddof=1), jax.nn.standardize(x), x.argmax(-1)),
    "order": lambda x, i: (jnp.sort(x), jnp.argsort(x), lax.top_k(x, 2)),
    "rounding": lambda x, i: (lax.round(i / 2 - 1), jnp.round(i / 2), x % 0.7, x // 0.3),
    "integers": lambda x, i: (i & 3, (i - 3) // 2, (i - 3) % 3, ~i, (i > 1) | (i < 1)),
    "branches": lambda x, i: lax.switch(i[0, 0], [jnp.exp, jnp.tanh, jnp.square], x),
    "loops": lambda x, i: (
        lax.while_loop(lambda y: abs(y).max() < 50, lambda y: y * 2, x),
        lax.fori_loop(0, 3, lambda n, y: y * n + 1, x),
    ),
    "grouped heads": lambda x, i: jax.nn.dot_product_attention(
        (q := x.reshape(*x.shape[:2], 2, 3)), q[:, :, :1], q[:, :, 1:], is_causal=True
    ),
    "activations": lambda x, i: [
        f(x) for f in (nnx.softplus, nnx.elu, nnx.leaky_relu, nnx.hard_swish, jax.nn.mish, nnx.selu)
    ],
}


@exhaustive
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_agrees_with_jax(name):
    model = import_model(FUNCTIONS[name], inputs=(X, ROWS))
    assert "batch_size" in model.source
    for rows in (ROWS, ROWS[::-1]):
        report = verify(model, FUNCTIONS[name], inputs={"x": X, "i": rows})
        assert report.verdict == "pass", str(report)


@settings(max_examples=3)
@given(st.data())
def test_any_convolution_and_pool_agree_with_flax(data):
    size, stride = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 2))
    padding = data.draw(st.sampled_from(["SAME", "VALID"]))
    layer = data.draw(st.sampled_from([linen.Conv, linen.ConvTranspose]))(
        2, (size, 2), (stride, 2), padding
    )
    pool, x = data.draw(st.sampled_from([linen.max_pool, linen.avg_pool])), floats(1, 7, 6, 3)
    params = {"params": {"kernel": floats(size, 2, 3, 2), "bias": floats(2)}}

    def net(params, x):
        return pool(layer.apply(params, x), (2, size), (stride, 1), padding)

    model = import_model((net, params), inputs=x)
    assert_allclose(model({"x": x})["output"], jax.jit(net)(params, x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", ["softplus", "silu", "leaky_relu"])
def test_the_derivative_of_an_activation_is_not_taken_for_it(name):
    slope, x = jax.grad(lambda x: getattr(jax.nn, name)(x).sum()), np.float32([-2, 0.5, 3])
    assert_allclose(
        *import_model(lambda x: slope(x), inputs=(x,))({"x": x}).values(), slope(x), 1e-6
    )
