"""What XLA plans to keep, with checkpoints and without."""

import pytest

from support.staging import temporary_bytes

LAYERS = """(require eshkol/xla eshkol/reverse-mode)
  (define (layer x) (matmul (tanh (matmul x (transpose x))) x))
  [({} (lambda (x) (sum (for/fold ([x x]) ([_ 12]) ({} (layer x)))))) (ones 256 8)]"""


@pytest.mark.parametrize("way", ["gradient", "reverse-mode"])
def test_the_form_keeps_under_half(way, evaluate):
    forms = "begin", "checkpoint"
    plain, fewer = (temporary_bytes(*evaluate(LAYERS.format(way, form))) for form in forms)
    assert fewer < plain / 2
