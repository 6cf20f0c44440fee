import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from eshkol_geometry import Ball, Stiefel
from eshkol_lang.interpreter import Interpreter
from eshkol_optim import adam, clip_by_global_norm, schedule, sgd
from eshkol_port import EshkolError, load, registry, train
from support.manifolds import SIZE, SPACES
from support.models import edit, handwritten


def descended(rule, params, slopes, steps):
    def step(state, count):
        params, inner = state
        changes, inner = rule.update(slopes(params, count), inner, params)
        return (optax.apply_updates(params, changes), inner), None

    return jax.lax.scan(step, (params, rule.init(params)), jnp.arange(steps))[0][0]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (adam(0.1, weight_decay=0.2), optax.adamw(0.1, weight_decay=0.2)),
        (sgd(0.1, momentum=0.8), optax.sgd(0.1, 0.8)),
        (
            optax.chain(clip_by_global_norm(0.5), sgd(schedule("cosine", 0.3, 20))),
            optax.chain(
                optax.clip_by_global_norm(0.5), optax.sgd(optax.cosine_decay_schedule(0.3, 20))
            ),
        ),
    ],
    ids=["adamw", "momentum", "clipping"],
)
def test_on_flat_weights_the_rules_are_optaxs(ours, theirs):
    start = {"a": jnp.arange(3.0), "b": [jnp.ones((2, 2))]}
    found = [descended(r, start, lambda p, _: jax.tree.map(jnp.cos, p), 20) for r in (ours, theirs)]
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), *found)


def test_clipping_measures_with_the_manifolds_metric():
    x, rule = np.float32([0.6, 0]), clip_by_global_norm(1.0, Ball())
    assert_allclose(rule.update(np.float32([0, 100]), (), x)[0], [0, 2 / 0.64], rtol=1e-6)


def test_clipping_keeps_the_direction_of_a_gradient_whose_square_overflows():
    for size in (1e20, 3e38):
        found = clip_by_global_norm(2.0).update(np.float32([size, size]), ())[0]
        assert_allclose(found, [2**0.5] * 2, rtol=1e-6)


def test_a_step_leaves_a_16_bit_weight_inside_the_ball():
    x, slope = jnp.array([[0.5, 0], [-100, 0]], "bfloat16")
    found = descended(sgd(1.0, Ball()), x, lambda *_: slope, 1)
    assert found.tolist() == [1 - 2**-7, 0]


@pytest.mark.full
@pytest.mark.parametrize(
    "make", [adam, lambda *given: sgd(*given, momentum=0.9)], ids=["adam", "sgd"]
)
def test_after_ten_thousand_noisy_steps_float32_weights_are_on_their_manifolds(make, rng):
    spaces = SPACES | {"stiefel": Stiefel()}
    start = {n: s.project(np.float32(0.1 * rng.normal(size=(8, SIZE)))) for n, s in spaces.items()}

    def slopes(params, count):
        noise = jax.random.normal(jax.random.key(count), (8, SIZE))
        return dict.fromkeys(params, noise - 0.5)  # The bias drives points outward.

    end = descended(make(0.02, spaces), start, slopes, 10_000)
    assert [name for name, space in spaces.items() if not space.contains(end[name]).all()] == []
    assert (np.linalg.norm(np.float64(end["ball"]), axis=-1) < 0.7**-0.5).all()
    assert_allclose(np.linalg.norm(end["sphere"], axis=-1), 0.6**-0.5, rtol=1e-6)
    assert_allclose(end["stiefel"].T @ end["stiefel"], np.eye(SIZE), atol=1e-5)


EMBEDDING = """(require eshkol/geometry)
(weight table [4 2] :init (lambda (shape) (randn shape)) :manifold {})
(weight bend [] :init 0.0)
(weight gain [] :init 1.0)
(define (ball p) (poincare-ball (- (exp p.bend))))
(define (forward p [ids : (Tensor i64 [n])])
  (* p.gain (distance (ball p) (gather p.table ids) (zeros 2))))"""
DATA = {"ids": np.arange(4), "target": np.float32([1, 2, 3, 4])}


@pytest.mark.full
def test_train_keeps_a_weight_on_a_manifold_whose_curvature_trains(tmp_path):
    model = load(handwritten(tmp_path, EMBEDDING.format("ball")))
    training = train(model, DATA, loss="mse", learning_rate=0.05, steps=300, clip_norm=5)
    params = training.model.params
    assert training.loss_after < 0.01 * training.loss_before
    assert params["bend"] != 0
    assert (np.exp(params["bend"]) * np.square(params["table"]).sum(-1) < 1).all()


@pytest.mark.full
def test_train_takes_the_riemannian_step_only_for_the_declared_weight(tmp_path):
    table = np.float32([[0.5, 0]] * 4)
    model = load(handwritten(tmp_path, EMBEDDING.format("(poincare-ball)"), table=table))
    params = train(
        model, DATA, loss="mse", optimizer="sgd", learning_rate=0.1, steps=1
    ).model.params
    start = 2 * np.arctanh(0.5)
    slopes = 2 * (start - DATA["target"]) / 4
    assert_allclose(params["table"][:, 0], np.tanh((start - 0.1 * slopes) / 2), rtol=1e-5)
    assert_allclose(params["gain"], 1 - 0.1 * start * slopes.sum(), rtol=1e-5)


def test_a_stored_weight_that_is_off_its_manifold_is_refused(tmp_path):
    model = load(handwritten(tmp_path, EMBEDDING.format("ball"), table=np.eye(4, 2, dtype="f")))
    with pytest.raises(EshkolError, match="table has 2 points off its manifold"):
        train(model, DATA, loss="mse")


def test_a_constant_weight_is_refused_only_on_a_manifold_that_trains(tmp_path):
    folder = handwritten(tmp_path, EMBEDDING.format("ball") + "(weight table :role constant)")
    with pytest.raises(EshkolError, match="table does not train, but its manifold depends"):
        train(load(folder), DATA, loss="mse")
    edit(folder, "(weight table :role", "(weight bend :role constant) (weight table :role")
    assert train(load(folder), DATA, loss="mse", steps=1).model.params["gain"] != 1


@pytest.mark.parametrize(
    ("manifold", "dtype", "norm"),
    [
        ("(sphere)", "float16", 1),
        pytest.param("(poincare-ball)", "bfloat16", 1 - 2**-7, marks=pytest.mark.full),
    ],
)
def test_train_keeps_a_16_bit_weight_on_its_manifold(manifold, dtype, norm, tmp_path):
    source = f"""(require eshkol/geometry) (weight table :manifold {manifold})
                 (define (forward p [ids : (Tensor i64 [n])])
                   (sum (cast (gather p.table ids) f32) -1))"""
    table = np.array([[0.597 if norm < 1 else 0.6, -0.8]] * 4, jnp.dtype(dtype))
    model = load(handwritten(tmp_path, source, table=table))
    training = train(model, DATA, loss="mse", learning_rate=1.0, steps=60)
    found = np.linalg.norm(np.float64(training.model.params["table"]), axis=-1)
    assert_allclose(found[1:], norm, atol=float(jnp.finfo(dtype).eps) / 2)


STEPS = """(require eshkol/xla eshkol/geometry)
(define start (record :point (tensor [0.5 0.1]) :gamma (ones 2) :heads 2))
(define (loss p) (+ (sum (square p.gamma)) (poincare-distance p.point (tensor [-0.5 0]) -1)))
(define (descend wrap . options)
  (let* ([optimizer (apply make-riemannian-adam 0.1 :beta1 0.9 :curvature -1.0 options)]
         [step (wrap (lambda (p) (riemannian-adam-step optimizer p (gradient loss p))))])
    (for/fold ([p start]) ([_ 6]) (step p))))"""


def run(text):
    with jax.enable_x64(True):
        return Interpreter(registry.installed()).evaluate(STEPS + text)


@pytest.mark.full
def test_an_eshkol_optimizer_keeps_its_state_through_compiled_steps():
    def loss(p):
        return jnp.sum(p["gamma"] ** 2) + Ball().distance(p["point"], np.float32([-0.5, 0]))

    start = {"point": np.float32([0.5, 0.1]), "gamma": np.ones(2, "f")}
    wanted = descended(adam(0.1, {"point": Ball()}), start, lambda p, _: jax.grad(loss)(p), 6)
    for found in run("[(descend values :on-ball '(point)) (descend jit :on-ball '(point))]"):
        assert found.fields["heads"] == 2
        for name, value in wanted.items():
            assert_allclose(found.fields[name].array, value, atol=1e-5)


@pytest.mark.parametrize(("option", "notes"), [("", 1), (":on-ball '()", 0)])
def test_a_curvature_that_applies_to_nothing_gets_one_note(option, notes, capsys):
    found = run(
        f"""(define o (make-riemannian-sgd 0.25 :curvature -1 {option}))
            (define step (jit (lambda (p) (optimizer-step o p (record :w (ones 2))))))
            (step (step (step (record :w (ones 2)))))"""
    )
    assert_allclose(found.fields["w"].array, 0.25)
    assert capsys.readouterr().err.count("in :on-ball") == notes


@pytest.mark.parametrize(
    "step",
    [
        "(optimizer-step (descent) (vector 0 0) (vector -3 -4))",
        "(optimizer-step (descent) '(0.0 0.0) '(-3.0 -4.0))",
        """(let ([p (optimizer-step (descent :on-ball '(x))
                                    (record :x '(0.0 0.0)) (record :x '(-3.0 -4.0)))]) p.x)""",
    ],
    ids=["vector", "list", "field"],
)
def test_a_sequence_of_numbers_is_one_point(step, capsys):
    start = "(define (descent . more) (apply make-riemannian-sgd 1 :curvature -1 more))"
    found = run(f"{start} (tensor {step} :dtype f64)")
    assert_allclose(found.array, np.tanh(5 / 4) * np.array([0.6, 0.8]), rtol=1e-12)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(("path", "message"), [("gamma", "off its manifold"), ("pont", "matches")])
def test_a_wrong_path_on_the_ball_is_refused(path, message):
    with pytest.raises(EshkolError, match=message):
        run(f"(descend values :on-ball '({path}))")


@pytest.mark.full
def test_the_core_ports_a_model_without_either_plugin(cli, tiny, monkeypatch):
    monkeypatch.setenv("ESHKOL_PORT_DISABLE", "geometry,optim")
    assert "poincare" not in cli("plugins").out
    assert cli("import tiny.onnx -o bare").status == 0
    assert cli("export bare -o bare.onnx").status == 0
