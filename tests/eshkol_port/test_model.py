import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from eshkol_port import EshkolError, import_model, load, train, verify
from support.models import edit, handwritten, normal, parse, port

LINEAR = "(define (forward p [x : (Tensor f32 [n 3])]) (linear x p.layer.0))"
LOOKUP = "(define (forward p [ids : (Tensor i64 [n])]) (gather p.table ids))"
W, B, X = normal(3, 2), normal(2), normal(4, 3)


@pytest.fixture
def linear(tmp_path):
    return handwritten(tmp_path, LINEAR, layer__0__weight=W, layer__0__bias=B)


def test_params_follow_the_paths(linear):
    params = load(linear).params
    assert isinstance(params["layer"], list)
    assert_array_equal(params["layer"][0]["weight"], W)


def test_a_draw_follows_any_key_of_jax_and_none_of_its_settings(tmp_path):
    source = "(define (forward p [x : (Tensor f32 [4 3])]) (* (linear x p.a) (randn 4 2)))"
    model = load(handwritten(tmp_path, source, a__weight=W))

    def drawn(key):
        return next(iter(model.apply(model.params, {"x": X}, key=key).values()))

    usual = drawn(key := jax.random.key(5))
    with jax.threefry_partitionable(False):
        assert_array_equal(drawn(key), usual)
    first, second = (drawn(jax.random.key(seed, impl="rbg")) for seed in (1, 2))
    assert (first != second).all()
    for wrong in (5, jax.random.split(key)):
        with pytest.raises(EshkolError, match="one key of JAX"):
            drawn(wrong)


def test_apply_works_under_jit_grad_and_vmap_and_leaves_x64_off(linear):
    model = load(linear)

    def total(params, x):
        return model.apply(params, {"x": x})["output"].sum()

    slopes = jax.jit(jax.grad(total))(model.params, X)["layer"][0]
    assert_allclose(slopes["weight"], np.tile(X.sum(0)[:, None], 2), rtol=1e-6)
    assert_allclose(slopes["bias"], [4, 4])
    each = jax.vmap(total, (None, 0))(model.params, X[:, None])
    assert_allclose(each, (X @ W + B).sum(1), rtol=1e-5)
    assert jnp.zeros(1).dtype == "float32"


def test_with_params_gives_a_new_model_that_saves(linear, tmp_path):
    model = load(linear)
    model.with_params(jax.tree.map(jnp.zeros_like, model.params)).save(tmp_path / "zero")
    assert not load(tmp_path / "zero")({"x": X})["output"].any()
    assert_allclose(model({"x": X})["output"], X @ W + B, rtol=1e-5)


def test_with_params_does_not_share_the_callers_memory(linear):
    model, memory = load(linear), np.ones(32, "float32")
    # JAX shares only memory that is aligned, so try each alignment.
    views = (memory[start : start + 2] for start in range(16))
    models = [model.with_params({"layer": [{"weight": W, "bias": bias}]}) for bias in views]
    memory[:] = 5
    assert_array_equal([each.params["layer"][0]["bias"] for each in models], 1)


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda m, d: train(m, d, loss="mse", steps=1e3), "steps must be an integer, got 1000.0"),
        (lambda m, d: train(m, d, loss="mse", batch_size=0), "batch size must be 1 or more"),
        (lambda m, d: train(m, d, loss="mse", seed=-1), "seed must be 0 or more"),
        (lambda m, d: train(m, d, loss="mse", learning_rate="0.1"), "must be a finite number"),
        (lambda m, d: train(m, d, loss=min), "must be a name or an .esk file"),
        (lambda m, d: train(m, [1], loss="mse"), "must be a dict of arrays"),
        (lambda m, d: train("folder", d, loss="mse"), "must be a Model"),
        (lambda m, d: verify("folder"), "must be a Model"),
        (lambda m, d: verify(m, 3), "no reference takes"),
        (lambda m, d: verify(m, seed=-1), "seed must be 0 or more"),
        (lambda m, d: m.export("m.onnx", opset=18.5), "opset must be an integer"),
        (lambda m, d: import_model(b"bytes"), "must be a path"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_refused(call, expected, linear):
    with pytest.raises(EshkolError, match=expected):
        call(load(linear), {"x": X, "target": X @ W})


def without_its_first_output(tmp_path, first):
    text = f"(float[2] x) => (float[2] {first}, float[2] z) {{{first} = Sin(x)  z = Cos(x)}}"
    port(parse(text), tmp_path)
    edit(tmp_path / "port", f"(record :{first} (sin x) :z (cos x))", "(cos x)")
    return load(tmp_path / "port")


def test_an_edit_that_drops_an_output_does_not_pass_its_name_on(tmp_path):
    assert list(without_its_first_output(tmp_path, "y")({"x": B})) == ["output"]
    with pytest.raises(EshkolError, match="1 unnamed output in place of output, z"):
        without_its_first_output(tmp_path, "output")({"x": B})


def test_params_of_the_wrong_shape_are_refused(linear):
    with pytest.raises(EshkolError, match=r"layer.0.bias must have shape \[2\]"):
        load(linear).with_params({"layer": [{"weight": W, "bias": normal(3)}]})


def test_an_index_out_of_range_raises_or_gives_nan_and_is_never_clamped(tmp_path):
    model = load(handwritten(tmp_path, LOOKUP, table=W))
    with pytest.raises(EshkolError, match=r"index 3 is out of range.*\n.*model.esk:2"):
        model({"ids": [0, 3]})
    assert np.isnan(jax.jit(model.apply)(model.params, {"ids": jnp.array([0, 3])})["output"]).all()


def test_64_bits_are_exact_in_a_call_and_refused_by_apply_without_x64(tmp_path):
    model = load(handwritten(tmp_path, "(define (forward p [n : (Tensor i64 [1])]) (* n 3))"))
    assert model({"n": [2**40 + 7]})["output"] == 3 * (2**40 + 7)
    with pytest.raises(EshkolError, match="needs 64 bits"):
        model.apply({}, {"n": np.array([1])})


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        ({}, r"the input ids \(i64 \[n\]\) is missing"),
        ({"ids": [0], "idz": [0]}, "no input idz"),
        ({"ids": [[0]]}, r"must be i64 \[n\], got shape \[1 1\]"),
        ({"ids": [0.5]}, "must be i64, got f64"),
        ({"ids": ["a"]}, "must hold numbers"),
    ],
)
def test_inputs_that_do_not_fit_are_refused(inputs, expected, tmp_path):
    with pytest.raises(EshkolError, match=expected):
        load(handwritten(tmp_path, LOOKUP, table=W))(inputs)


def test_the_source_declares_new_weights_and_roles(tmp_path):
    body = f"""(weight head.scale [2] :init 0.5)
               (weight *.bias :role constant)
               {LINEAR.replace("(linear x p.layer.0)", "(* p.head.scale (linear x p.layer.0))")}"""
    model = load(handwritten(tmp_path, body, layer__0__weight=W, layer__0__bias=B))
    assert jax.tree.map(np.shape, model.params) == {
        "head": {"scale": (2,)},
        "layer": [{"weight": (3, 2)}],
    }
    assert_allclose(model({"x": X})["output"], (X @ W + B) / 2, rtol=1e-5)


def test_a_weight_that_is_read_but_not_stored_is_an_error(tmp_path):
    with pytest.raises(EshkolError, match=r"(?s)has no field table.*did you mean tables"):
        load(handwritten(tmp_path, LOOKUP, tables=W))({"ids": [0]})


def test_output_in_forward_happens_once_for_each_call(tmp_path, capsys):
    model = load(handwritten(tmp_path, '(define (forward p x) (display "hi") x)'))
    model({"x": X})
    model({"x": X})
    assert capsys.readouterr().out == "hihi"


def test_a_module_in_the_folder_is_required_and_saved(tmp_path):
    folder = handwritten(tmp_path, "(require parts) (define (forward p x) (twice x))")
    (folder / "parts.esk").write_text("(define (twice x) (* 2 x))")
    load(folder).save(tmp_path / "copy")
    assert_array_equal(load(tmp_path / "copy")({"x": X})["output"], 2 * X)


@pytest.mark.parametrize(
    "attempt",
    [
        '(open-output-file "{path}")',
        '(eval (list (string->symbol "open-output-file") "{path}"))',
        '(define-macro (m) (open-output-file "{path}") 1) (m)',
        "(require helper)",
    ],
)
def test_a_models_source_gets_files_only_if_the_user_allows(attempt, tmp_path):
    path = (tmp_path / "made.txt").as_posix()
    folder = handwritten(tmp_path, attempt.format(path=path) + "(define (forward p x) x)")
    (folder / "helper.esk").write_text(f'(open-output-file "{path}")')
    with pytest.raises(EshkolError, match="--allow files"):
        load(folder)
    assert not (tmp_path / "made.txt").exists()
    load(folder, allow=["files"])
    assert (tmp_path / "made.txt").exists()


def test_the_folder_holds_three_files_and_no_absolute_path(tiny):
    assert {p.name for p in tiny.iterdir()} == {"model.esk", "model.json", "weights.safetensors"}
    assert json.loads((tiny / "model.json").read_text())["original"]["path"] == "../tiny.onnx"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("model.json", b'{"format_version": 99}', "upgrade eshkol-port"),
        ("model.json", b"{", "model.json is damaged"),
        ("weights.safetensors", b"version https://git-lfs", "Git LFS pointer"),
        ("model.esk", b"(define x 1)", "provides no forward"),
    ],
)
def test_a_damaged_folder_is_refused(name, content, expected, linear):
    (linear / name).write_bytes(content)
    with pytest.raises(EshkolError, match=expected):
        load(linear)


def test_force_replaces_a_model_keeps_other_files_and_spares_other_folders(linear, tmp_path):
    (linear / "notes.txt").write_text("mine")
    load(linear).save(linear, force=True)
    assert (linear / "notes.txt").read_text() == "mine"
    with pytest.raises(EshkolError, match="not a model folder"):
        load(linear).save(tmp_path, force=True)


LOOPING = """
(define (forward p [x : (Tensor f32 [n])])
  (let loop ([y (* x p.w)])
    (if (> (sum y) 1) (loop (/ y 2)) (guard (e [#t (- y)]) (when (< (sum y) 0) (raise 'low)) y))))
"""


def test_a_loop_that_an_input_ends_runs_differentiates_and_trains(tmp_path):
    model = load(handwritten(tmp_path, LOOPING, w=np.float32([3.0])))
    inputs = {"x": np.float32([2.0])}
    assert model(inputs)["output"] == 0.75
    assert model({"x": np.float32([-2.0])})["output"] == 6
    assert "while" in str(jax.make_jaxpr(model.apply)(model.params, inputs))
    assert jax.grad(lambda p: model.apply(p, inputs)["output"].sum())(model.params)["w"] == 0.25
    data = inputs | {"target": np.float32([0.5])}
    trained = train(model, data, loss="mse", optimizer="sgd", learning_rate=1, steps=1)
    assert trained.model.params["w"] == 3 - 2 * 0.25 * 0.25
