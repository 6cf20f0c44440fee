"""The hub, through its real client and a stand-in server."""

import json
import re
from dataclasses import replace
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
import safetensors.numpy
import yaml
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from numpy.testing import assert_allclose, assert_array_equal

import eshkol_hub
import eshkol_port
from eshkol_lang.interpreter import PERMISSIONS, Interpreter
from eshkol_port import EshkolError, registry
from support.models import edit, handwritten, normal, parse
from support.stand_in_hub import serving

W, B, X = normal(16, 16), normal(16), normal(3, 16)
PORT_FILES = {"model.esk", "model.json", "weights.safetensors"}


def affine(weight=W):
    text = "(float[n,16] x) => (float[n,16] y) { h = MatMul(x, w) y = Add(h, b) }"
    return parse(text, w=weight, b=B)


ONNX = affine().SerializeToString()


@pytest.fixture
def hub(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("hf")) as server:
        server.add("acme/affine", {"onnx/model.onnx": ONNX, "onnx/model_int8.onnx": b"other"})
        yield server


@pytest.fixture
def model(hub):
    return eshkol_hub.load_pretrained("acme/affine")


def refusal(cli, line):
    outcome = cli(line)
    assert (outcome.status, outcome.err.count("error[")) == (2, 1), outcome.err
    assert not Path("port").exists()
    return outcome.err


def assert_computes(model, weight=W):
    assert_allclose(model({"x": X})["y"], X @ weight + B, atol=1e-5)


def run(text, allow=PERMISSIONS):
    with jax.enable_x64(True):
        return Interpreter(registry.installed(), allow=allow).evaluate(text)


def test_an_import_records_its_source_and_verifies(cli, hub):
    assert "chose onnx/model.onnx" in cli("import hf://acme/affine -o port").err
    assert json.loads(Path("port/model.json").read_text())["metadata"] == {
        "eshkol.hub.repository": "acme/affine",
        "eshkol.hub.file": "onnx/model.onnx",
        "eshkol.hub.commit": hub.repositories["acme/affine"].refs["main"],
    }
    assert cli("verify port").status == 0


@pytest.mark.parametrize(
    "ending", ["@v2", "@refs/pr/1", "@a%2Fb/net/x.onnx", "@v2/net", "@{sha}/net/x.onnx"]
)
def test_a_revision_and_a_file_are_followed(hub, ending):
    repository = hub.add("acme/many", {"net/x.onnx": ONNX})
    sha = repository.commit({"net/x.onnx": affine(-W).SerializeToString()}, "v2")
    repository.refs |= {"refs/pr/1": sha, "a/b": sha}
    assert_computes(eshkol_port.import_model(f"hf://acme/many{ending.format(sha=sha)}"), -W)


@pytest.mark.parametrize("location", ["w.bin", "data/" + "long" * 40])
def test_external_data_comes_along_also_offline(cli, hub, location):
    Path("data").mkdir()
    onnx.save(affine(), "m.onnx", save_as_external_data=True, location=location, size_threshold=0)
    files = {f"onnx/{name}": Path(name).read_bytes() for name in ("m.onnx", location)}
    hub.add("acme/large", files)
    assert cli("import hf://acme/large -o port").status == 0
    assert cli("verify port").status == 0
    hub.outage = 0
    assert_computes(eshkol_port.import_model("hf://acme/large/onnx/m.onnx"))


def test_a_copy_that_was_cut_short_is_made_again_and_a_bad_cache_is_named(cli, hub, monkeypatch):
    onnx.save(affine(), "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    hub.add("acme/large", {name: Path(name).read_bytes() for name in ("m.onnx", "w.bin")})
    sha = hub.repositories["acme/large"].refs["main"]
    (home := Path(constants.HF_ASSETS_CACHE, "eshkol-port", "acme--large", sha)).mkdir(parents=True)
    (home / "m.onnx").touch()
    assert_computes(eshkol_port.import_model("hf://acme/large"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", "w.bin")
    assert "cannot transfer acme/large" in refusal(cli, "import hf://acme/large -o port")


def test_a_failure_of_the_library_for_large_files_is_one_message(cli, hub, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("CAS service error")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail)
    assert "CAS service error" in refusal(cli, "import hf://acme/affine -o port")


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("acme", "not an address"),
        ("acme/aff ine", "not an address"),
        ("acme/affine@", "not an address"),
        ("acme/affine/../x.onnx", "not an address"),
        ("datasets/acme/rows", "not the repository of a model"),
        ("acme/absent", "has no model acme/absent"),
        ("acme/affine@v9", "has no revision v9"),
        ("acme/affine/onnx/modle.onnx", "did you mean onnx/model.onnx"),
        ("acme/gated", "is gated"),
        ("acme/several", "several models: a.onnx, b.onnx"),
        ("acme/weights", "load-weights DIR hf://acme/weights"),
        ("acme/empty", "has no file that ends in"),
        ("acme/broken", "w.bin, which is missing"),
    ],
)
def test_each_failure_has_its_message(hub, address, words):
    hub.add("acme/gated", {"model.onnx": ONNX}, gated=True)
    hub.add("acme/several", {"a.onnx": ONNX, "b.onnx": ONNX})
    hub.add("acme/weights", {"model.safetensors": b""})
    hub.add("acme/empty", {})
    onnx.external_data_helper.set_external_data((broken := affine()).graph.initializer[0], "w.bin")
    broken.graph.initializer[0].ClearField("raw_data")
    hub.add("acme/broken", {"model.onnx": broken.SerializeToString()})
    with pytest.raises(EshkolError) as caught:
        eshkol_port.import_model(f"hf://{address}")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("outage", "words"),
    [(0, "cannot reach"), (200, "is not the hub"), (503, "answered 503"), (None, "HF_HUB_OFFLINE")],
)
def test_without_the_hub_only_the_cache_serves(cli, hub, monkeypatch, outage, words):
    hub.add("acme/new", {"model.onnx": ONNX})
    hub.add("acme/half", {"model.onnx": ONNX, "small.onnx": ONNX})
    for address in ("acme/affine", "acme/half/small.onnx"):
        eshkol_hub.load_pretrained(address)
    hub.outage = outage
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", outage is None)
    for name in ("new", "half"):
        assert words in refusal(cli, f"import hf://acme/{name} -o port")
    assert "using the cached commit" in cli("import hf://acme/affine -o port").err
    assert_computes(eshkol_port.load("port"))


def test_sharded_weights_load_from_an_address(hub, model):
    index = {"weight_map": {"w": "1.safetensors", "b": "2.safetensors"}}
    files = {
        "1.safetensors": safetensors.numpy.save({"w": 2 * W}),
        "2.safetensors": safetensors.numpy.save({"b": B}),
        "model.safetensors.index.json": json.dumps(index).encode(),
    }
    hub.add("acme/shards", files | {"model.onnx": ONNX})
    with pytest.warns(UserWarning, match="chose model.safetensors.index.json"):
        assert_computes(model.with_weights("hf://acme/shards"), 2 * W)


def test_a_dtype_narrows_weights_and_products_and_survives_saving(hub, tmp_path):
    eshkol_hub.load_pretrained("acme/affine", dtype="bf16", device="cpu").save(tmp_path / "half")
    model = eshkol_port.load(tmp_path / "half")
    assert {x.dtype for x in jax.tree.leaves(model.params)} == {np.dtype(ml_dtypes.bfloat16)}
    x, w, b = (each.astype(ml_dtypes.bfloat16).astype("float32") for each in (X, W, B))
    y = model({"x": X})["y"]
    assert y.dtype == "float32"
    assert_allclose(y, x @ w + b, rtol=2**-7, atol=2**-5)  # Two roundings of numbers below 8.


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dtype": "i8"}, "the dtype i8"),
        ({"dtype": 3}, "the dtype 3"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": "f16"}, "w is too large for f16"),
    ],
)
def test_an_option_that_cannot_be_met_is_refused(hub, options, words):
    hub.add("acme/huge", {"model.onnx": affine(1e6 * W).SerializeToString()})
    with pytest.raises(EshkolError, match=words):
        eshkol_hub.load_pretrained("acme/huge", **options)


def test_eshkol_loads_tunes_and_pushes(cli, hub):
    np.savez("data.npz", x=X, target=X)
    url = run("""
        (define model (load-pretrained "acme/affine" :dtype 'bf16 :device "cpu:0"))
        (define tuned (lora model :rank 2 :target-modules ["w"]))
        (train tuned "data.npz" :epochs 3 :learning-rate 1e-2)
        (save-model tuned "tuned")
        (push-to-hub tuned :repo "me/tuned" :private #t :readme (generate-model-card tuned))""")
    repository = hub.repositories["me/tuned"]
    assert repository.private
    assert url.endswith(repository.refs["main"])
    card = repository.files["README.md"].decode()
    assert yaml.safe_load(card.split("---")[1])["base_model"] == "acme/affine"
    assert "trained for 3 steps" in card
    again, tuned = eshkol_hub.load_pretrained("me/tuned"), eshkol_port.load("tuned")
    assert_array_equal(again({"x": X})["y"], tuned({"x": X})["y"])


@pytest.mark.parametrize("name", ["load-pretrained", "push-to-hub", "generate-model-card"])
def test_source_without_authority_cannot_name_the_hub(name):
    with pytest.raises(EshkolError, match="python"):
        run(name, allow=["files"])


def test_a_push_is_one_commit_of_the_models_own_files(cli, hub, tmp_path):
    original = affine()
    onnx.helper.set_model_props(original, {"data": f"from {tmp_path}/rows.csv", "url": "a://b/c/"})
    onnx.save(original, "inner.onnx")
    eshkol_port.import_model("inner.onnx").save("mine")
    Path("mine/model.esk").rename("mine/inner.esk")
    Path("mine/model.esk").write_text(
        "(require inner :as inner)"
        "(define (forward p [x : (Tensor f32 [n 16])]) (inner/forward p x))"
    )
    for name in ("loss.esk", "log.jsonl", "README.md"):
        Path("mine", name).write_text(";; secret")
    outcome = cli("push-to-hub mine --repo me/mine --json")
    assert outcome.status == 0, outcome.err
    repository = hub.repositories["me/mine"]
    assert (len(repository.commits), repository.private) == (2, False)
    assert set(json.loads(outcome.out)["files"]) == PORT_FILES | {"inner.esk", "README.md"}
    assert len(repository.files) == 6
    sent = b"".join(repository.files.values()) + hub.received
    assert not re.search(b"secret|inner.onnx|" + re.escape(tmp_path.name.encode()), sent)
    assert json.loads(repository.files["model.json"])["metadata"] == {"url": "a://b/c/"}
    assert cli("import hf://me/mine -o port").status == 0
    assert_computes(eshkol_port.load("port"))


def test_a_pushed_source_has_no_authority(cli, hub, model):
    eshkol_hub.push_to_hub(model, repo="me/m")
    source = model.source + '\n(open-output-file "written")'
    hub.repositories["me/m"].commit({"model.esk": source.encode()})
    assert "files" in refusal(cli, "import hf://me/m -o port")
    assert not Path("written").exists()


def test_a_generated_card_is_renewed_and_a_written_one_is_kept(hub, model):
    eshkol_hub.push_to_hub(model, repo="me/m")
    repository = hub.repositories["me/m"]
    eshkol_hub.push_to_hub(eshkol_hub.load_pretrained("acme/affine", dtype="f16"), repo="me/m")
    assert b"in f16" in repository.files["README.md"]
    repository.commit({"README.md": (edited := b"Mine.\n" + repository.files["README.md"])})
    with pytest.warns(UserWarning, match="kept the README.md"):
        eshkol_hub.push_to_hub(model, repo="me/m")
    assert repository.files["README.md"] == edited
    with pytest.warns(UserWarning, match="replaced the README.md"):
        eshkol_hub.push_to_hub(model, repo="me/m", readme="New.")
    assert repository.files["README.md"] == b"New."


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"repo": "me/public", "private": True}, "me/public is public"),
        ({"repo": "me/web"}, "model.json that is not part of a port"),
        ({"repo": "them/new"}, "answered 403"),
        ({"repo": "new"}, "owner/name"),
        ({"repo": "me/public", "private": "no"}, "true or false"),
        ({"repo": "me/public", "readme": "README.md"}, "looks like a file's name"),
        ({"repo": "me/public", "readme": "---\nlicense: [\n---"}, "Invalid metadata"),
        ({"repo": "me/public", "readme": f"In {Path.home() / 'data'}."}, "path of this machine"),
    ],
)
def test_a_refused_push_uploads_nothing(hub, model, options, words):
    hub.add("me/public", {})
    hub.add("me/web", {"model.json": b"{}"})
    with pytest.raises(EshkolError, match=words):
        eshkol_hub.push_to_hub(model, **options)
    assert not hub.large_files
    assert {len(each.commits) for each in hub.repositories.values()} == {1}


@pytest.mark.parametrize(("token", "words"), [("", "needs a token"), ("hf_old", "answered 401")])
def test_a_push_needs_a_good_token(cli, model, monkeypatch, token, words):
    model.save("mine")
    monkeypatch.setenv("HF_TOKEN", token)
    assert words in refusal(cli, "push-to-hub mine --repo me/m")


def test_a_push_that_is_overtaken_or_cut_down_says_so(hub, model):
    hub.add("me/ignoring", {".gitignore": b"*.json"})
    with pytest.raises(EshkolError, match=r"did not keep model\.json"):
        eshkol_hub.push_to_hub(model, repo="me/ignoring")
    repository = hub.add("me/busy", {})
    hub.on_upload = lambda: repository.commit({"README.md": b"Theirs."})
    with pytest.raises(EshkolError, match="answered 412"):
        eshkol_hub.push_to_hub(model, repo="me/busy")
    assert repository.files["README.md"] == b"Theirs."


def test_a_source_that_needs_authority_is_not_pushed(hub, tmp_path):
    folder = handwritten(tmp_path, "(define (forward p x) x)")
    edit(folder, "(define", '(file-exists? "x") (define')
    with pytest.raises(EshkolError) as caught:
        eshkol_hub.push_to_hub(eshkol_port.load(folder, allow=["files"]), repo="me/m")
    assert "without --allow" in caught.value.hint
    assert "me/m" not in hub.repositories


def test_a_card_invents_nothing_and_replaces_no_file(cli, model):
    model.save("mine")
    assert cli("generate-model-card mine -o README.md").status == 0
    card = Path("README.md").read_text("utf-8")
    assert card == cli("generate-model-card mine").out
    assert yaml.safe_load(card.split("---")[1]) == {
        "library_name": "eshkol-port",
        "tags": ["eshkol"],
    }
    assert f"{W.size + B.size} numbers in f32" in card
    assert "already exists" in refusal(cli, "generate-model-card mine -o README.md")


def test_names_stay_text_in_a_card(model):
    def structure(name):
        keys = "eshkol.hub.repository", "eshkol.hub.file", "eshkol.hub.commit"
        metadata = dict.fromkeys(keys, name) | {"eshkol.labels": json.dumps([name, name])}
        names = {"inputs": {"x": name}, "outputs": {"y": name}}
        provenance = replace(model._provenance, metadata=metadata, trained_steps=1, **names)
        named = eshkol_port.Model(replace(model._port(), provenance=provenance))
        _, front, body = eshkol_hub.generate_model_card(named).split("---\n", 2)
        tokens = MarkdownIt().enable("table").parse(body)
        kinds = [x.type for token in tokens for x in (token, *(token.children or ()))]
        return yaml.safe_load(front), kinds

    plain = structure("plain")
    pieces = [
        "`",
        "``",
        "|",
        "\\",
        "\n",
        "\r",
        " ",
        "<script>",
        "[a](b)",
        "---",
        "license: mit",
        "*",
    ]

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from(pieces), min_size=1, max_size=5).map("".join))
    def check(name):
        assert structure(name) == plain

    check()
