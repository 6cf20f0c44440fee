"""Which stored floats train, which are only kept, and which become numbers in the source."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

from eshkol_port import load
from support.models import assert_round_trip, edit, normal, parse, port

ANGLES = np.arange(16)[:, None] / 100 ** (np.arange(4) / 4)
SINUSOIDS = np.float32(np.concatenate([np.sin(ANGLES), np.cos(ANGLES)], 1))


def model(body, producer="pytorch", **weights):
    original = parse(f"(float[n, 16, 8] x) => (float[n, 16, 8] y) {{{body}}}", **weights)
    original.producer_name = producer
    return original


def roles(original, folder):
    return assert_round_trip(original, [{"x": normal(2, 16, 8)}], folder)._roles


@pytest.mark.parametrize(("name", "producer"), [("s", "pytorch"), ("scale", "")])
def test_a_named_scalar_is_a_weight_even_if_it_is_one(name, producer, tmp_path):
    original = model(f"y = Mul(x, {name})", producer, **{name: np.float32(1)})
    assert roles(original, tmp_path) == {name: "trained"}


def test_an_epsilon_is_a_number_in_the_source(tmp_path):
    assert roles(model("y = Add(x, eps)", eps=np.float32(1e-5)), tmp_path) == {}


def test_a_fresh_group_norm_trains_though_its_names_were_lost(tmp_path):
    body = """ones = Constant<value_floats = [1.0, 1.0]>()
              zeros = Constant<value_floats = [0.0, 0.0]>()
              groups = Constant<value_ints = [0, 2, -1]>()  shape = Shape(x)
              a = Reshape(x, groups)  b = InstanceNormalization(a, ones, zeros)
              c = Reshape(b, shape)  d = Mul(c, val_1)  y = Add(d, val_2)"""
    original = model(body, val_1=np.ones((16, 1), "f"), val_2=np.zeros((16, 1), "f"))
    assert list(roles(original, tmp_path).values()) == ["trained"] * 2


@pytest.mark.parametrize(
    ("table", "role"),
    [
        (SINUSOIDS, "constant"),
        (np.float32(100 ** -(np.arange(8) / 8)), "constant"),
        (np.tanh(normal(16, 8)), "trained"),
        (np.zeros((16, 8), "f"), "trained"),
        (np.ones((16, 8), "f"), "trained"),
    ],
    ids=["sinusoids", "frequencies", "learned", "zeros", "ones"],
)
def test_positions_train_unless_a_formula_made_them(table, role, tmp_path):
    assert roles(model("y = Add(x, pe)", pe=table), tmp_path) == {"pe": role}


@pytest.mark.parametrize("names", [("mean", "std"), ("val_1", "val_2")])
def test_what_standardises_an_input_is_kept_and_does_not_train(names, tmp_path):
    stored = dict(zip(names, (normal(8), 1 + normal(8) ** 2), strict=True))
    ported = port(model("c = Sub(x, {})  y = Div(c, {})".format(*names), **stored), tmp_path)
    assert ported.params == {}
    ported.export(tmp_path / "w.safetensors")
    assert set(safetensors.numpy.load_file(tmp_path / "w.safetensors")) == set(names)


def test_the_exporters_word_counts_for_more_than_a_guess(tmp_path):
    original = model("a = Add(x, pe)  y = Mul(a, gain)", pe=SINUSOIDS, gain=normal(8))
    for name, kind in {"pe": "PARAMETER", "gain": "BUFFER"}.items():
        key = "pkg.torch.export.graph_signature.InputSpec.kind"
        original.graph.value_info.add(name=name).metadata_props.add(key=key, value=kind)
    assert port(original, tmp_path)._roles == {"pe": "trained", "gain": "constant"}


def test_import_names_its_guesses_and_the_source_can_overrule_them(cli, tmp_path):
    stored = {"pe": SINUSOIDS, "scale": np.float32(2), "w": normal(8, 8)}
    onnx.save(model("a = Add(x, pe)  b = MatMul(a, w)  y = Mul(b, scale)", **stored), "m.onnx")
    notes = cli("import m.onnx -o port").err
    assert "guessed the role trained for scale\n" in notes
    assert "guessed the role constant for pe\n" in notes
    edit(tmp_path / "port", "(weight pe :role constant)", "(weight scale :role constant)")
    assert set(load("port").params) == {"pe", "w"}


def test_what_only_makes_the_scales_of_a_resize_does_not_train(tmp_path):
    body = """twice = Constant<value_floats = [1.0, 2.0, 1.0]>()  scales = Div(twice, factor)
              y = Resize(x, , scales)"""
    assert roles(model(body, "", factor=np.float32([1, 2, 1])), tmp_path) == {}
