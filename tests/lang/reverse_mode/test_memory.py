"""What `reverse-mode` keeps of a long loop."""

import gc

import jax
import pytest

from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.procedures import Primitive
from support.staging import temporary_bytes

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def looped(turns):
    return f"(lambda (x) (do ([i 0 (+ i 1)] [y x (sin (+ x y))]) ((= i {turns}) (sum y))))"


def test_a_compiled_loop_keeps_states_in_proportion_to_the_root_of_its_turns(run):
    point, state = run("(ones [1000] :dtype f64)"), 8000
    short, long = (
        temporary_bytes(run(f"(reverse-mode {looped(n)})"), point) for n in (100, 10_000)
    )
    assert short < 40 * state
    assert long < 400 * state


@pytest.mark.full
def test_an_interpreted_loop_keeps_few_of_its_values(run):
    def live():
        gc.collect()
        return sum(x.shape == (77,) for x in jax.live_arrays())

    text = """(lambda (at-end)
                (reverse-mode (lambda (x) (do ([i 0 (+ i 1)] [y x (sin (+ x y))])
                                              ((= i 2000) (at-end) (sum y))))
                              (ones [77] :dtype f64)))"""
    counts = []
    machine.call(run(text), Primitive("at-end", lambda: counts.append(live())))
    assert 0 < counts[0] < 700
