"""Data as people save it trains as the same arrays do, or is refused with the cause."""

import bz2
import json
import random
from itertools import islice

import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from numpy.testing import assert_array_equal

from eshkol_port import EshkolError, train
from eshkol_port.data.dataset import Dataset
from eshkol_port.data.examples import Examples, Reading
from eshkol_port.data.table import Table
from support import learners

X = np.float32([[1.5, -2, 0.125], [0, 1000.25, 3], [4, 5, -0.5]])
LABELS = [1, 0, 1]
CSV = "a,b,c,label\n1.5,-2,0.125,1\n0,1000.25,3,0\n4,5,-0.5,1\n"
EUROPEAN = CSV.replace(",", ";").replace(".", ",")
LINES = "".join(
    json.dumps({"x": x.tolist(), "target": y}) + "\n" for x, y in zip(X, LABELS, strict=True)
)
SAVED = {
    "plain.csv": CSV,
    "semicolons.csv": EUROPEAN,
    "tabs.tsv": CSV.replace(",", "\t"),
    "marked.csv": "\ufeff" + CSV.replace("\n", "\r\n"),
    "wide.csv": CSV.encode("utf-16"),
    "blank rows.csv": "\n" + CSV.replace("\n", "\n\n,,,\n"),
    "title.csv": 'sep=;\n"Measured, in 2024";;;\n\n' + EUROPEAN,
    "preamble.csv": "Label,of the run\n" + CSV,
    "numpy.csv": "# " + CSV,
    "capitals.CSV": CSV.upper(),
    "spaces.csv": CSV.replace(",", " , "),
    "quoted.csv": "".join(f'"{x}"\n' for x in EUROPEAN.replace(";", '","').split()),
    "index.csv": "".join(f"{n or ''},{x},\n" for n, x in enumerate(CSV.split())),
    "words.csv": CSV.replace(",1\n", ",Yes\n", 1)
    .replace(",1\n", ",yes \n")
    .replace(",0\n", ",NO\n"),
    "truths.csv": CSV.replace(",1\n", ",TRUE\n").replace(",0\n", ",false\n"),
    "packed.csv.bz2": bz2.compress(CSV.encode()),
    "plain.jsonl": LINES,
    "untidy.jsonl": "\ufeff\n" + LINES.upper().replace("\n", "\r\n\r\n"),
    "fields.jsonl": "".join(
        json.dumps({"label": y, **dict(zip("abc", x.tolist(), strict=True))}) + "\n"
        for x, y in zip(X, LABELS, strict=True)
    ),
    "arrays.safetensors": safetensors.numpy.save({"x": X, "target": np.array(LABELS)}),
}


def saved(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def whole(model, data, **reading):
    examples = Examples(model, data, Reading(**reading))
    return examples.batch(next(examples.training.once(99)))


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_its_arrays(name, tmp_path):
    inputs, target = whole(learners.affine(tmp_path), saved(tmp_path, name, SAVED[name]))
    assert_array_equal(inputs["x"], X, strict=True)
    assert_array_equal(target, LABELS)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        (
            "a.csv",
            CSV.replace("1000.25", "n/a"),
            "b is 'n/a' on line 3 of .*, which is not a number",
        ),
        ("a.csv", CSV.replace("1000.25", ""), "line 3 of .* has no value for b"),
        ("a.csv", CSV.replace("1000.25", "NaN"), "x on line 3 of .* holds nan"),
        ("a.csv", CSV.replace("1000.25", "1e99"), "line 3 .* which is no f32"),
        (
            "a.csv",
            CSV.replace("1000.25", "1000,25"),
            "line 3 .* has 5 fields, but the header has 4",
        ),
        ("a.csv", CSV.replace("1000.25", '"1,000"'), "line 3 .* a fraction or thousands"),
        ("a.csv", EUROPEAN.replace("1000,25", "1.000"), "line 3 .* other numbers have decimal com"),
        ("a.csv", CSV.replace("1000.25", '"1000'), "line 3 .* is not CSV"),
        ("a.csv", CSV.replace("3,0", "3,2"), "the label 2 in target on line 3 of"),
        ("a.csv", CSV.replace("3,0", "3,?"), "label is '\\?' on line 3"),
        ("a.csv", CSV.partition("\n")[2], "has no header"),
        ("a.csv", CSV.partition("\n")[0], "holds no examples"),
        ("a.csv", CSV.replace("c,", "B,"), "the name b twice"),
        ("a.csv", CSV.replace("\n", ",7\n"), r"4 columns besides the target \(a, b, c, 7\)"),
        ("a.csv", "a,b,c,label\n1,2,3,x\n1,2,3,y\n1,2,3,z\n", r"3 classes \(x, y, z\)"),
        ("a.csv", CSV.replace("a,", "é,").encode("cp1252"), "line 1 .* is not UTF-8"),
        ("a.csv", "", "is empty"),
        ("a.csv", CSV.replace("1000.25", "inf"), "x on line 3 of .* holds inf"),
        ("a.csv", "a;b;c;label\n1.200;2;3;0\n", "line 2 .* a fraction or thousands"),
        ("a.csv", "a,b,c,label\n1,2,3,x\n1,2,3,NA\n", "NA on line 3 .* marks no class"),
        ("a.xlsx", b"PK\3\4", "no kind of file to train on"),
        ("a.jsonl", f"[{LINES}]", "line 1 .* is not JSON"),
        ("a.jsonl", LINES.replace('"target": 0', '"other": 0'), "line 2 .* no value for target"),
        ("a.jsonl", LINES.replace("[0.0, ", "["), r"have the lengths 2, 3"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(name, content, expected, tmp_path):
    with pytest.raises(EshkolError, match=expected):
        train(learners.affine(tmp_path), saved(tmp_path, name, content), loss="cross-entropy")


def test_quotes_between_tabs_may_be_only_text(tmp_path):
    file = saved(tmp_path, "a.tsv", 'text\tlabel\n"good\tIris A\nbad\tb\nfilm"\tiris a\n')
    model = learners.bag_of_words(tmp_path)
    examples = Examples(model, file, Reading(learners.tokenizer(tmp_path)))
    assert (len(examples.training), examples.classes) == (3, ["b", "Iris A"])


def test_texts_are_padded_to_a_few_lengths_with_a_mask(tmp_path):
    text = f'Label,Text\n1,"good, café"\n0,"not\n{"very " * 18}"\n'
    model, file = learners.bag_of_words(tmp_path), saved(tmp_path, "a.csv", text)
    inputs, target = whole(model, file, tokenizer=learners.tokenizer(tmp_path))
    assert inputs["input_ids"].tolist() == [[2, 8, 9] + [0] * 29, [7] + [6] * 18 + [0] * 13]
    assert_array_equal(inputs["attention_mask"], inputs["input_ids"] > 0)
    assert target.tolist() == [1, 0]
    with pytest.raises(EshkolError, match="--tokenizer"):
        whole(model, file)
    training = train(model, file, tokenizer=tmp_path, max_length=8, steps=1)
    assert "1 text had more than 8 tokens, and lost the rest" in training.notes


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_word_that_the_tokenizer_cannot_encode_is_refused(name, tmp_path):
    model, file = learners.bag_of_words(tmp_path), saved(tmp_path, name, "label,text\n1,odd\n")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"good": 0}, unk_token="absent"))
    words.save(str(tmp_path / "words.json"))
    with pytest.raises(EshkolError, match="cannot encode the text"):
        Examples(model, file, Reading(tmp_path / "words.json"))


@pytest.mark.parametrize("token", [10, -1])
def test_a_token_out_of_range_is_refused_with_its_row(token, tmp_path):
    model, ids = learners.bag_of_words(tmp_path), np.ones((50, 4), int)
    ids[41, 2] = token
    with pytest.raises(EshkolError, match=f"row 41 of input_ids holds {token}, .* 0 to 9"):
        train(model, {"input_ids": ids, "attention_mask": ids * 0 + 1, "target": ids[:, 0]})
    rows = ([1], [2, 3, 4], [5, token])
    text = "".join(json.dumps({"input_ids": row, "label": 0}) + "\n" for row in rows)
    with pytest.raises(EshkolError, match=f"input_ids on line 3 of .* holds {token}"):
        train(model, saved(tmp_path, "a.jsonl", text))


def test_shards_may_order_their_columns_and_their_classes_as_they_like(tmp_path):
    (folder := tmp_path / "shards").mkdir()
    saved(folder, "0.csv", "a,b,c,label\n1.5,-2,0.125,yes\n")
    saved(folder, "1.csv", "label;c;b;a\nno;3;1000,25;0\nyes;-0,5;5;4\n")
    saved(folder, ".DS_Store", "junk")
    inputs, target = whole(model := learners.affine(tmp_path), folder)
    assert_array_equal(inputs["x"], X)
    assert_array_equal(target, LABELS)
    saved(folder, "2.csv", CSV)
    with pytest.raises(EshkolError, match=r"target is text .*0.csv, but numbers .*2.csv"):
        whole(model, folder)


@pytest.mark.parametrize("seed", range(20))
def test_each_pass_has_each_example_once_and_can_start_anywhere(seed):
    draw = random.Random(seed)
    counts = [draw.randint(2, 9) for _ in range(draw.randint(2, 5))]
    tables = [Table({"n": 100 * n + np.arange(count)}) for n, count in enumerate(counts)]
    everything = Dataset.whole(tables.__getitem__, counts)
    kept, held = everything.split(0.3, seed)

    def drawn(batches):
        return [int(x) for batch in batches for x in batch["n"]]

    size, count = draw.randint(1, 7), len(kept)
    stream = drawn(islice(kept.forever(size, seed), 4 * count))
    assert len(held) == round(0.3 * sum(counts))
    for start in range(0, 4 * count, count):
        assert sorted(stream[start : start + count] + drawn(held.once(4))) == drawn(
            everything.once(3)
        )
    assert drawn(islice(kept.forever(size, seed, 5), 3)) == stream[5 * size : 8 * size]
    assert stream != drawn(islice(kept.forever(size, None), 4 * count))
