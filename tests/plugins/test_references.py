"""One two-layer network, ported from ONNX, against itself in other forms."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

from eshkol_port import EshkolError, load, verify
from eshkol_port.testing import assert_gradients, assert_matches
from support.models import edit, normal, parse, port
from support.optional import flax_nnx

pytestmark = pytest.mark.usefixtures("quickly_compiled")

W1, W2, ZEROS, X = normal(4, 4), normal(4, 4, seed=1), np.zeros(4, "f"), normal(5, 4)
NETWORK = """(float[n, 4] x) => (float[n, 4] y) {
    h = Gemm<transB = 1>(x, w1, b1)  t = Tanh(h)  y = Gemm(t, w2, b2) }"""


@pytest.fixture
def model(tmp_path):
    return port(parse(NETWORK, w1=W1, b1=ZEROS, w2=W2, b2=ZEROS), tmp_path)


def network(p, x):
    return jnp.tanh(x @ p["w1"].T + p["b1"]) @ p["w2"] + p["b2"]


PARAMS = {"w1": W1, "b1": ZEROS, "w2": W2, "b2": ZEROS}


def in_nnx():
    nnx = flax_nnx()

    class Network(nnx.Module):
        def __init__(self):
            layers = (nnx.Linear(4, 4, rngs=nnx.Rngs(n)) for n in range(3))
            self.first, self.second, self.spare = layers
            self.first.kernel[...], self.second.kernel[...] = jnp.asarray(W1.T), jnp.asarray(W2)
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
            del self.spare.bias

        def __call__(self, features):
            return self.second(self.dropout(jnp.tanh(self.first(features))))

    return Network()


def in_linen():
    layers = {
        "layers_0": {"kernel": W1.T, "bias": ZEROS},
        "layers_2": {"kernel": W2, "bias": ZEROS},
    }
    return linen.Sequential([linen.Dense(4), jnp.tanh, linen.Dense(4)]), {"params": layers}


def methods(report):
    return {check.name: check.method for check in report.checks if check.kind == "gradient"}


@pytest.mark.parametrize(
    "make",
    [lambda: (network, PARAMS), in_nnx, in_linen, lambda: in_linen()[0].bind(in_linen()[1])],
    ids=["function", "nnx", "linen", "bound"],
)
def test_a_jax_model_gives_values_gradients_and_the_line(make, model, tmp_path):
    report = assert_gradients(model, make(), inputs={"x": X})
    assert (report.verdict, set(methods(report).values())) == ("pass", {"reference"})
    assert any("spare.kernel" in note for note in report.notes) == (make is in_nnx)
    edit(tmp_path / "port", "tanh", "sigmoid")
    (fault,) = verify(load(tmp_path / "port"), make(), inputs={"x": X}).faults
    assert ("has tanh" in fault.cause, fault.node.startswith("tanh")) == (True, True)


def test_a_numpy_function_in_a_file_gives_only_values(model, cli):
    np.savez("w.npz", **PARAMS)
    Path("mine.py").write_text(
        "import numpy as np\np = np.load('w.npz')\n"
        "def net(x): return np.tanh(np.asarray(x, float) @ p['w1'].T) @ p['w2']\n"
        "def broken(x): return 1 / 0\n"
    )
    outcome = cli("verify port --gradients --against mine.py:net")
    assert (outcome.status, "consistency only" in outcome.out, "own" in outcome.out) == (
        0,
        True,
        False,
    )
    for target, message in [
        ("mine.py:broken", "ZeroDivisionError"),
        ("mine.py", "defines no model"),
    ]:
        outcome = cli(f"verify port --against {target}")
        assert (outcome.status, message in outcome.err) == (2, True)


@pytest.mark.parametrize("factors", [None, normal(5, 4, seed=2)], ids=["sum", "given"])
def test_recorded_arrays_bring_their_inputs_and_gradients(factors, model, tmp_path):
    y, pull = jax.vjp(network, PARAMS, X)
    slopes, of_x = pull(np.ones((5, 4), "f") if factors is None else factors)
    arrays = {"x": X, "y": y, "grad/x": of_x, "grad/w1": slopes["w1"]}
    arrays |= {} if factors is None else {"grad/y": factors}
    np.savez(file := tmp_path / "r.npz", **arrays)
    found = methods(assert_gradients(model, file))
    assert {name for name in found if found[name] == "reference"} == {"x", "w1"}
    np.savez(file, **arrays | {"grad/w1": slopes["w1"].T})
    assert [c.name for c in verify(model, file, gradients=True).checks if c.status == "fail"] == [
        "w1"
    ]
    with pytest.raises(EshkolError, match="recorded for another x"):
        verify(model, file, inputs={"x": X + 1})


def test_no_recorded_gradient_is_passed_over_in_silence(model, tmp_path):
    y, pull = jax.vjp(network, PARAMS, X)
    slope = pull(np.ones((5, 4), "f"))[0]["w2"]
    arrays = {"x": X, "y": y, "weight/w1": W1, "grad/w2": 7 * slope, "grad/net.w2": slope}
    np.savez(file := tmp_path / "r.npz", about="a run", **arrays)
    report = verify(model, file, gradients=True)
    others = {check.name: check.status for check in report.checks if check.status != "pass"}
    assert others == {"w2": "fail", "net.w2": "not checked"}


def test_a_cast_of_the_output_does_not_loosen_the_tolerance(model, tmp_path):
    edit(tmp_path / "port", "(linear hidden", "((lambda (t w) (cast (linear t w) bf16)) hidden")
    assert verify(load(tmp_path / "port"), (network, PARAMS)).verdict == "fail"


def test_a_reference_that_computes_in_16_bits_is_held_to_them(tmp_path):
    text = """(float[n, 4] x) => (float[n, 4] y) {
                h = Cast<to = 10>(x)  t = Tanh(h)  y = Cast<to = 1>(t) }"""
    report = verify(port(parse(text), tmp_path), lambda x: jnp.tanh(x.astype("f2")).astype("f"))
    assert {(check.status, check.tolerance) for check in report.checks} == {("pass", 1e-2)}


@pytest.mark.parametrize("edited", [":b (sin x) :a (cos x)", ":a (sin x)"])
def test_outputs_are_paired_in_the_originals_order(edited, tmp_path):
    def both(x):
        return jnp.sin(x), jnp.cos(x)

    text = "(float[n] x) => (float[n] a, float[n] b) {a = Sin(x)  b = Cos(x)}"
    assert verify(port(parse(text), tmp_path), both)
    edit(tmp_path / "port", ":a (sin x) :b (cos x)", edited)
    assert verify(load(tmp_path / "port"), both).verdict == "fail"


@pytest.mark.parametrize("name", ["w1", "kernel"])
def test_a_symmetric_weight_has_its_gradient_compared_the_right_way_round(name, tmp_path):
    model = port(parse(NETWORK, w1=np.eye(4, dtype="f"), b1=ZEROS, w2=W2, b2=ZEROS), tmp_path)
    params = {name: np.eye(4, dtype="f"), "b1": ZEROS, "w2": W2, "b2": ZEROS}
    reference = lambda p, x: network(p | {"w1": p[name]}, x), params
    assert set(methods(assert_gradients(model, reference)).values()) == {"reference"}


def test_a_reference_may_choose_another_slope_on_a_kink(tmp_path):
    model = port(parse("(float[n] x) => (float[n] y) {y = Relu(x)}"), tmp_path)
    inputs = {"x": [0, 1, -1, 0]}
    report = verify(model, lambda x: jnp.where(x >= 0, x, 0), inputs=inputs, gradients=True)
    assert [c.status for c in report.checks if c.kind == "gradient"] == ["not checked"]


def test_a_jax_function_draws_the_numbers_that_it_draws_for_its_owner(tmp_path):
    def features(x):
        return x @ jax.random.normal(jax.random.key(0), (4, 4))

    text = "(float[n, 4] x) => (float[n, 4] y) {y = MatMul(x, w)}"
    drawn = np.array(features(np.eye(4, dtype="f")))
    assert_matches(port(parse(text, w=drawn), tmp_path), features)


def test_a_recorded_intermediate_narrows_down_the_line(model, tmp_path):
    hidden = np.tanh(X @ W1.T)
    np.savez(file := tmp_path / "r.npz", x=X, hidden=hidden, y=hidden @ W2)
    edit(tmp_path / "port", "tanh", "sin")
    (fault,) = verify(load(tmp_path / "port"), file).faults
    assert (fault.node, fault.summary.endswith("sin")) == ("hidden", True)


def test_another_folder_and_the_onnx_library_are_references(model, cli, tmp_path):
    model.save("before")
    assert "against the reference's own" in cli("verify port --against before --gradients").out
    assert cli("verify port --reference onnx-reference").status == 0
    edit(tmp_path / "port", "tanh", "relu")
    assert "tanh at before/model.esk" in cli("verify port --against before").out
    with pytest.raises(AssertionError, match="the reference has tanh"):
        assert_matches("port")
    assert "the Tanh node t" in cli("verify port --reference onnx-reference").out


@pytest.mark.full
def test_a_pytorch_module_or_program_is_a_reference_and_is_left_as_it_was(model, tmp_path, cli):
    import torch

    layers = torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Dropout(), torch.nn.Linear(4, 4)
    module = torch.nn.Sequential(*layers)
    named = {"0.weight": W1, "0.bias": ZEROS, "3.weight": W2.T, "3.bias": ZEROS}
    module.load_state_dict({name: torch.tensor(x) for name, x in named.items()})
    module[0].requires_grad_(False)
    assert set(methods(assert_gradients(model, module)).values()) == {"reference"}
    assert (module.training, module[0].weight.requires_grad, module[3].weight.grad) == (
        True,
        False,
        None,
    )
    torch.export.save(torch.export.export(module.eval(), (torch.tensor(X),)), "m.pt2")
    np.savez("in.npz", x=X)
    outcome = cli("verify port --against m.pt2 --inputs in.npz --gradients")
    assert (outcome.status, "consistency" in outcome.out) == (0, False)
    edit(tmp_path / "port", "tanh", "relu")
    assert "aten.tanh.default in 1" in verify(load("port"), module).faults[0].node
    assert "aten.tanh" in cli("verify port --against m.pt2 --inputs in.npz").out
