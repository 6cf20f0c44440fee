"""all-MiniLM-L6-v2, ported from its module in transformers."""

import pytest

from eshkol_port import import_model
from support.ports import assert_faithful

NAME = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.exhaustive
def test_minilm_ports_from_its_module(tmp_path):
    transformers = pytest.importorskip("transformers")
    module, tokenizer = (
        kind.from_pretrained(NAME) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    model = import_model(module, inputs=tokenizer(["A small test."], return_tensors="pt"))
    assert model._trained().keys() == module.state_dict().keys()
    assert model.source.count("\n") < 50
    others = tokenizer(
        ["One.", "Two words more.", "And a third"], padding=True, return_tensors="pt"
    )
    expected = module(**others).last_hidden_state.detach().numpy()
    assert abs(model(others)["last_hidden_state"] - expected).max() < 1e-4
    assert_faithful(model, module, others, expected, tmp_path)
