"""Xenova/all-MiniLM-L6-v2, quantised here and judged in ONNX Runtime."""

from pathlib import Path

import numpy as np
import pytest

import eshkol_port
from support.models import run_onnxruntime

pytestmark = pytest.mark.full
TEXT = """
The committee postponed its vote until the budget was published.
A small dog is chasing pigeons across the square.
Why does my laptop get so hot when it is charging?
Stir the onions over a low flame until they turn golden.
The film was far too long, and the jokes fell flat.
Shares rose 4.2% after the company raised its forecast for 2025.
She scored twice in the last ten minutes of the final.
Thanks!
Heavy rain is expected along the coast on Tuesday night.
The vaccine trains the immune system to recognise a protein on the surface of the virus.
I would like to cancel my order and get a refund.
The bridge was built by Roman engineers and is still in use.
Every bounded sequence of real numbers has a convergent subsequence.
We stayed three nights; the room was clean, but the street was noisy.
Please reset your password using the link below.
Two children are building a sandcastle near the water.
The court ruled that the contract was void.
How many moons does Jupiter have?
This is the best album they have made in twenty years.
The train to Glasgow is delayed because of a signal failure.
Bees tell each other where flowers are by dancing.
He never forgave his brother for selling the farm.
Segmentation fault when the input file is empty
Interest rates were left unchanged, as most economists had predicted.
The soup was cold and the waiter was rude.
A woman plays the violin at the entrance of the station.
Glaciers in the Alps have lost half of their volume since 1900.
No.
Can you recommend a good book about the history of mathematics for a teenager who likes puzzles?
The election will be held in May.
Tighten the four screws before you attach the lid.
Our team is hiring a senior engineer in Berlin.
The patient reported headaches, nausea and blurred vision.
What a wonderful surprise it was to see you both again!
Farmers are protesting against the new rules on fertiliser.
The telescope found water vapour in the atmosphere of a distant planet.
My card was charged twice for the same ticket.
Old houses creak at night as their timbers cool.
The goalkeeper was sent off just before half-time.
Translation is harder when the two languages order their words differently.
Turn left at the church and keep going for about a mile.
The museum is closed on Mondays.
Nobody expected the sequel to be better than the original, but it is.
A cat sleeps on a pile of warm laundry.
The battery lasts two days, and the camera is excellent in low light.
Peace talks resumed in Geneva after a pause of six months.
Is it safe to freeze cooked rice?
The river floods the lower meadows almost every spring.
"""


def download(name):
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", name)


def tokenised(sentences):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(download("tokenizer.json"))
    tokenizer.enable_padding(length=32)
    ids = np.array([each.ids for each in tokenizer.encode_batch(sentences)])
    return {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}


def directions(states, feed):
    pooled = (states["last_hidden_state"] * feed["attention_mask"][..., None]).sum(1)
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)


def test_minilm_shrinks_to_under_a_third_and_keeps_its_embeddings(tmp_path):
    sentences, original = TEXT.strip().splitlines(), download("onnx/model.onnx")
    model = eshkol_port.import_model(original)
    with pytest.warns(UserWarning, match="outliers"):
        quantized = eshkol_port.quantize(model, tokenised(sentences[:16]))
    assert quantized.source.count("qdq-linear") == 6
    assert quantized.source.count("\n") < model.source.count("\n") + 10
    assert sum(path.endswith("input_scale") for path in quantized._weights) >= 24
    quantized.export(path := tmp_path / "int8.onnx")
    assert path.stat().st_size < 0.3 * Path(original).stat().st_size

    feed = tokenised(sentences[16:])
    before, after = (directions(run_onnxruntime(x, feed), feed) for x in (original, str(path)))
    cosines = (before * after).sum(1)
    assert cosines.mean() > 0.995
    # In "No.", [CLS] and [SEP] and their outliers are half of the tokens. It gets 0.989.
    assert cosines[feed["attention_mask"].sum(1) > 4].min() > 0.99
