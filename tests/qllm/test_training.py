import gc
import runpy
import sys
from itertools import pairwise
from pathlib import Path

import jax
import numpy as np
import pytest

import eshkol_port
from eshkol_lang.interpreter import Interpreter
from eshkol_port import EshkolError, registry
from eshkol_qllm import new_model, sample
from support.models import edit

pytestmark = pytest.mark.usefixtures("quickly_compiled")

SIZES = {
    "dim": 8,
    "hidden_dim": 16,
    "num_heads": 2,
    "num_layers": 1,
    "vocab_size": 4,
    "max_seq_len": 6,
}
COUNTING = (np.arange(6) + np.arange(4)[:, None]) % 4
DATA = {"input_ids": COUNTING, "target": (COUNTING + 1) % 4}


@pytest.fixture(scope="module")
def counting():
    """A model trained for 1,000 full-batch steps, and the arrays that were alive on the way."""
    alive = []

    def count(step, *_):
        if step in (100, 1000):
            gc.collect()
            alive.append(sum(array.nbytes for array in jax.live_arrays()))

    model = new_model(SIZES | {"scoring": "geodesic", "alphabet": "abcé"})
    options = {"optimizer": "sgd", "learning_rate": 0.003, "steps": 1000, "progress": count}
    return eshkol_port.train(model, DATA, loss="cross-entropy", **options), alive


def test_the_full_batch_loss_falls_at_every_step_in_flat_memory(counting):
    training, alive = counting
    assert all(after < before for before, after in pairwise(training.losses))
    assert training.loss_after < training.loss_before / 4
    assert alive[1] <= alive[0]


def test_sampling_goes_on_past_the_context(counting, cli):
    counting[0].model.save("port")
    assert cli("sample port --prompt bc --length 9 --temperature 0").out == "bcéabcéabcé\n"
    assert cli("sample port --tokens 3,0 --length 2 --top-k 1").out == "3,0,1,2\n"
    assert "has no 'x'" in cli("sample port --prompt x").err
    assert "below 4" in cli("sample port --tokens 4").err


def test_draws_follow_the_softmax_of_the_logits_over_the_temperature(counting):
    model = counting[0].model
    shares = jax.nn.softmax(model({"input_ids": [[2]]})["logits"][0, 0] / 2)
    draws = [sample(model, [2], 1, temperature=2, seed=seed)[1] for seed in range(400)]
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 400, shares, atol=0.07)


def test_a_model_edited_to_look_ahead_is_sampled_without_padding(counting, tmp_path):
    counting[0].model.save(tmp_path / "port")
    edit(tmp_path / "port", "(linear x p.output_weights)", "(flip (linear x p.output_weights) 1)")
    assert sample(eshkol_port.load(tmp_path / "port"), [2, 3], 1, temperature=0) == [2, 3, 3]


def test_dropout_draws_anew_in_each_step_and_only_in_training():
    plain, dropping = (new_model(SIZES | {"dropout_rate": rate}) for rate in (0, 0.5))
    inputs = {"input_ids": COUNTING}
    np.testing.assert_equal(plain(inputs), dropping(inputs))
    one = {name: array[:1] for name, array in DATA.items()}
    run = eshkol_port.train(dropping, one, loss="cross-entropy", learning_rate=1e-9, steps=3)
    assert min(np.diff(sorted([run.loss_before, *run.losses]))) > 1e-5


@pytest.mark.full
def test_a_qllm_trains_through_its_primitives(evaluate):
    first, last, drawn = Interpreter(registry.installed()).evaluate(
        """(require eshkol/xla eshkol/nn eshkol/qllm)
           (define ids (tensor [[0 1 2]] :dtype i64))
           (define (loss logits) (cross-entropy logits (modulo (+ ids 1) 3) :axis -1))
           (define adam (make-riemannian-adam 0.03))
           (define (slopes m) (qllm-backward m ids (gradient loss (qllm-forward m ids))))
           (define (moved model) (qllm-optimizer-step adam (get-params model) (slopes model)))
           (define step (jit (lambda (model) (set-params model (moved model)))))
           (define start (make-qllm :dim 4 :hidden-dim 4 :num-heads 1 :num-layers 1 :vocab-size 3
                                    :max-seq-len 3 :scoring 'dot-product))
           (define end (for/fold ([model start]) ([_ 40]) (step model)))
           [(item (loss (qllm-forward start ids))) (item (loss (qllm-forward end ids)))
            (qllm-sample end [0 1 2] 2 :temperature 0)]"""
    )
    assert first == pytest.approx(np.log(3), abs=0.05)
    assert (last < 0.2, list(drawn)) == (True, [0, 1, 2, 0, 1])


def test_a_negative_token_is_refused(counting):
    with pytest.raises(EshkolError, match="a token is negative"):
        counting[0].model({"input_ids": [[-1]]})


def test_only_a_qllm_is_sampled(tiny):
    with pytest.raises(EshkolError, match="only a qLLM"):
        sample(eshkol_port.load(tiny), [1])


@pytest.fixture
def character_example(cli, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["example"])
    return runpy.run_path(Path(__file__).parents[2] / "examples" / "character_model.py")["main"]


@pytest.mark.full
def test_the_character_example_learns_and_exports(character_example):
    loss, bigram, mismatch = character_example(steps=120)
    assert loss < bigram + 0.3
    assert mismatch < 1e-5


@pytest.mark.exhaustive
def test_the_character_example_beats_a_bigram_model(character_example):
    loss, bigram, mismatch = character_example()
    assert loss < bigram - 0.3
    assert mismatch < 1e-5
