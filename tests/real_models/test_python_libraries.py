"""PyTorch and transformers, called from Eshkol."""

import jax
import numpy as np
import pytest

import eshkol_python
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, registry

pytestmark = pytest.mark.full
NAME = "sentence-transformers/all-MiniLM-L6-v2"

SOURCE = f"""
(import-python numpy :as np)
(import-python torch)
(import-python transformers :only [AutoModel AutoTokenizer])

(define tokenizer (AutoTokenizer.from_pretrained "{NAME}"))
(define (tokenize text) (tokenizer text :return_tensors "np" :padding #t :truncation #t))
(define model (AutoModel.from_pretrained "{NAME}"))

(define tokens (tokenize ["A port" "is source code"]))
(define out
  (python-with (torch.no-grad)
    (lambda (_)
      (model (torch.as-tensor tokens.input_ids) (torch.as-tensor tokens.attention_mask)))))
[tokens.input_ids (python->eshkol out.last_hidden_state)
 (python->eshkol (torch.ones 2 :dtype torch.bfloat16))]
"""


def test_transformers_gives_eshkol_what_it_gives_python():
    from transformers import AutoModel, AutoTokenizer

    with jax.enable_x64(True):
        ids, hidden, ones = Interpreter(registry.installed(), allow=PERMISSIONS).evaluate(SOURCE)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokens = tokenizer(["A port", "is source code"], return_tensors="pt", padding=True)
    wanted = AutoModel.from_pretrained(NAME)(**tokens).last_hidden_state.detach()
    np.testing.assert_array_equal(ids.array, tokens.input_ids)
    np.testing.assert_allclose(hidden.array, wanted, atol=1e-6)
    assert (ones.array.dtype.name, ones.array.tolist()) == ("bfloat16", [1, 1])


def test_an_export_takes_tensors_of_pytorch_that_need_no_gradient(tmp_path):
    import torch

    signature = "[(Tensor f32 [n]) -> (Tensor f32 [n])]"
    (tmp_path / "p.esk").write_text(f"(export-to-python square :signature {signature})")
    square = eshkol_python.load(tmp_path / "p.esk").square
    assert square(torch.tensor([2.0, 3.0])).tolist() == [4, 9]
    with pytest.raises(EshkolError, match="detach"):
        square(torch.ones(2, requires_grad=True))
