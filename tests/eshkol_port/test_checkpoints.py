"""Checkpoints in and out. NumPy says what a checkpoint computes, as its framework would."""

import json
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import eshkol_port
from eshkol_port import EshkolError
from support.models import edit, handwritten, normal, parse, port

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("quickly_compiled"),
]

X = normal(3, 8)
SQUARE, TAPERED = (8, 8, 8), (8, 8, 6)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def state(widths=SQUARE, seed=0):
    """The tensors of `nn.Linear` layers, whose matrices are `[out in]`."""
    return {
        f"net.fc{i}.{field}": normal(*shape, seed=10 * seed + i)
        for i in range(len(widths) - 1)
        for field, shape in {
            "weight": (widths[i + 1], widths[i]),
            "bias": widths[i + 1 :][:1],
        }.items()
    }


def computed(tensors, prefix="net."):
    x = X
    for i in range(2):
        x = np.tanh(x @ tensors[f"{prefix}fc{i}.weight"].T + tensors[f"{prefix}fc{i}.bias"])
    return x


def ported(tensors, way="matmul"):
    """PyTorch writes `gemm` for a matrix of inputs, and otherwise a nameless transposed copy."""
    stored, lines = {}, []
    for i in range(2):
        stored[f"b{i}"] = tensors[f"net.fc{i}.bias"]
        stored[f"w{i}"] = (
            tensors[f"net.fc{i}.weight"] if way == "gemm" else tensors[f"net.fc{i}.weight"].T
        )
        product = f"m{i} = MatMul(x{i}, w{i}) s{i} = Add(m{i}, b{i})"
        lines += [f"s{i} = Gemm<transB=1>(x{i}, w{i}, b{i})" if way == "gemm" else product]
        lines += [f"x{i + 1} = Tanh(s{i})"]
    model = parse(f"(float[n,8] x0) => (float[n,m] x2) {{ {' '.join(lines)} }}", **stored)
    names = {
        "gemm": {"w": "net.fc{}.weight", "b": "net.fc{}.bias"},
        "matmul": {"w": "onnx::MatMul_{}", "b": "net.fc{}.bias"},
        "nameless": {"w": "val_1{}", "b": "val_2{}"},
    }[way]
    return port(renamed(model, {n: names[n[0]].format(n[1]) for n in stored}), Path())


def renamed(model, names):
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


def saved(tensors, name="like.safetensors"):
    save_file({key: np.asarray(x, order="C") for key, x in tensors.items()}, name, {"format": "pt"})
    return name


def tuned(model, by):
    seeds = iter(range(100, 200))
    return model.with_params(
        jax.tree.map(
            lambda w: np.asarray(w) + by * normal(*w.shape, seed=next(seeds)), model.params
        )
    )


def exported(model, tensors):
    model.export("out.safetensors", like=saved(tensors), force=True)
    return load_file("out.safetensors")


def assert_computes(model, tensors, prefix="net."):
    assert_allclose(model({"x0": X})["x2"], computed(tensors, prefix), atol=1e-5)


def prefixed(tensors, prefix):
    return {prefix + name.removeprefix("net."): x for name, x in tensors.items()}


def test_an_export_computes_what_the_tuned_model_does():
    @settings(max_examples=25)
    @given(
        st.sampled_from(["gemm", "matmul", "nameless"]),
        st.sampled_from([SQUARE, TAPERED]),
        st.sampled_from(["net.", "bert.net.", "model."]),
        st.sampled_from([0, 0.05, 3]),
    )
    def check(way, widths, prefix, by):
        model = tuned(ported(state(widths), way), by)
        assert_computes(model, exported(model, prefixed(state(widths), prefix)), prefix)

    check()


@pytest.mark.parametrize(
    ("way", "widths", "layout"),
    [
        ("gemm", SQUARE, np.asarray),
        ("matmul", TAPERED, np.asarray),
        ("matmul", TAPERED, np.transpose),
        ("gemm", TAPERED, np.transpose),
    ],
)
def test_unrelated_values_are_oriented_by_the_record_or_by_other_layers(way, widths, layout):
    other = state(widths, seed=1)
    checkpoint = saved({name: layout(x) for name, x in other.items()})
    assert_computes(ported(state(widths), way).with_weights(checkpoint), other)


def test_each_square_matrix_follows_its_own_values():
    near = {name: x + 0.1 * normal(*x.shape, seed=7) for name, x in state().items()}
    mixed = near | {"net.fc1.weight": near["net.fc1.weight"].T}
    assert_computes(ported(state(), "gemm").with_weights(saved(mixed)), near)


def test_a_square_matrix_without_evidence_is_refused():
    with pytest.raises(EshkolError, match=r"which way round .* net\.fc0\.weight, net\.fc1\.weight"):
        ported(state()).with_weights(saved(state(seed=1)))


@pytest.mark.parametrize("way", ["matmul", "nameless"])
def test_weights_that_moved_far_need_the_original(way):
    model = tuned(ported(state(), way), 3)
    onnx.save(parse("(float x) => (float y) { y = Relu(x) }"), "model.onnx")
    with pytest.raises(EshkolError, match=r"which way round|no weight of the model"):
        exported(model, state())
    assert not Path("out.safetensors").exists()


def test_an_embedding_does_not_orient_a_handwritten_layer(tmp_path):
    body = "(define (forward p [i : (Tensor i64 [n])]) (linear (gather p.e.weight i) p.fc.weight))"
    model = eshkol_port.load(handwritten(tmp_path, body, e__weight=X, fc__weight=normal(8, 8)))
    with pytest.raises(EshkolError, match="which way round"):
        model.with_weights(saved({"e.weight": -X, "fc.weight": normal(8, 8, seed=1)}))


def test_a_missed_match_is_not_covered_by_the_old_tensor():
    odd = {name.replace("net.fc1", "last"): x for name, x in state(seed=1).items()}
    with pytest.raises(EshkolError, match=r"net\.fc1\.weight \(last\.weight\)"):
        exported(ported(state(), "gemm"), odd)


def test_a_weight_that_the_exporter_joined_from_others_is_refused():
    parts = {"rnn.bias_ih": normal(4), "rnn.bias_hh": normal(4, seed=1)}
    text = "(float[n,8] x) => (float[n,8] y) { h = Mul(x, scale) y = Add(h, val_7) }"
    model = port(parse(text, scale=normal(8), val_7=np.hstack([*parts.values()])), Path())
    with pytest.raises(EshkolError, match=r"rnn\.bias_hh, rnn\.bias_ih"):
        exported(model, parts | {"scale": normal(8)})


def test_a_frozen_table_that_lost_its_name_is_loaded_or_refused(tmp_path):
    text = "(float[3,8] x) => (float[3,8] y) { h = Mul(x, scale) y = Add(h, val_7) }"
    (path,) = port(parse(text, scale=normal(8), val_7=X), tmp_path)._provenance.weights
    edit(
        tmp_path / "port", "(provide forward)", f"(provide forward) (weight {path} :role constant)"
    )
    model, checkpoint = (
        eshkol_port.load("port"),
        {"scale": normal(8), "positions": X + 0.1 * X[::-1]},
    )
    loaded = model.with_weights(saved(checkpoint))
    assert_array_equal(loaded({"x": 0 * X})["y"], checkpoint["positions"])
    with pytest.raises(EshkolError, match="positions"):
        model.with_weights(saved(checkpoint | {"positions": X[::-1]}))


def test_a_head_that_is_known_to_be_another_is_listed():
    base = {name: x for name, x in state().items() if "fc0" in name}
    with pytest.warns(UserWarning, match=r"NOT paired with pooler\.weight"):
        written = exported(ported(state(), "gemm"), base | {"pooler.weight": normal(8, 8, seed=5)})
    assert_array_equal(written["pooler.weight"], normal(8, 8, seed=5))


def test_two_networks_in_one_checkpoint_are_told_apart_by_value_or_refused():
    model = ported(state(), "gemm")
    both = prefixed(state(seed=1), "a.net.") | prefixed(state(), "b.net.")
    written = exported(model := tuned(model, 0.05), both)
    assert_computes(model, written, "b.net.")
    assert_array_equal(computed(written, "a.net."), computed(state(seed=1)))
    with pytest.raises(EshkolError, match="in several ways"):
        exported(model, both | prefixed(state(seed=2), "b.net."))


def test_the_command_keeps_dtypes_and_metadata_and_lists_both_leftovers(cli):
    ported(state())
    Path("port/model.esk").write_text(
        Path("port/model.esk").read_text().rstrip()[:-1] + "(weight head.weight [8 2] :init 0))"
    )
    like = {name: x.astype(ml_dtypes.bfloat16) for name, x in state().items()}
    like |= {"ids": np.arange(5), "pooler.weight": normal(4, 3)}
    outcome = cli(f"export port -o out.safetensors --like {saved(like)}")
    assert "because the model lacks them: ids, pooler.weight" in outcome.err
    assert "has no place for them: head.weight" in outcome.err
    assert "rounded 4 tensors to bf16" in outcome.err
    assert Path("out.safetensors").read_bytes() == Path("like.safetensors").read_bytes()
    with safe_open("out.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_adapters_are_merged_on_the_way_out_and_not_applied_twice():
    model = tuned(eshkol_port.lora(ported(state()), rank=2), 0.2)
    assert_computes(model, written := exported(model, state()))
    assert_computes(model.with_weights("out.safetensors"), written)
    model.save("adapted")
    assert_computes(ported(state(seed=1), "gemm").with_weights("adapted"), written)


def language_model(*, tied):
    table = normal(12, 8)
    text = "(int64[n] i) => (float[n,12] y) { x = Gather(e, i) y = MatMul(x, h) }"
    model = parse(text, e=table, h=table.T if tied else table.T + 0.01 * normal(8, 12))
    return port(renamed(model, {"e": "wte.weight", "h": "onnx::MatMul_1"}), Path()), table


def test_a_tied_weight_goes_to_each_of_its_names():
    model, table = language_model(tied=True)
    written = exported(model := tuned(model, 0.1), {"wte.weight": table, "lm_head.weight": table})
    for name in written:
        assert_array_equal(written[name], model.params["wte"]["weight"])
    loaded = model.with_weights(saved({"lm_head.weight": normal(12, 8, seed=1)}))
    assert_array_equal(loaded.params["wte"]["weight"], normal(12, 8, seed=1))


def test_what_only_one_side_ties_is_refused():
    model, table = language_model(tied=True)
    with pytest.raises(EshkolError, match="both as embeddings and as a matrix"):
        model.with_weights(saved({"wte.weight": table, "lm_head.weight": -table}))
    with pytest.raises(EshkolError, match=r"has only wte\.weight for both"):
        exported(language_model(tied=False)[0], {"wte.weight": table})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"net.bn0.running_var": np.ones(8, "f")}, r"folded into other weights: net\.bn0"),
        ({"net.fc0.lora_A.weight": normal(2, 8)}, "LoRA factors"),
        ({"net.fc1.weight": normal(5, 8)}, r"net\.fc1\.weight is .*5 8"),
        ({"net.fc1.weight": np.ones((8, 8), "int8")}, "does not fit"),
        ({"net.fc1.weight": state()["net.fc1.weight"] * 1.25}, "not as a plain copy"),
    ],
)
def test_a_checkpoint_that_means_something_else_is_refused(changes, words):
    model = ported(state())
    with pytest.raises(EshkolError, match=words):
        model.with_weights(saved(state() | changes))
    with pytest.raises(EshkolError, match=words):
        exported(model, state() | changes)


def test_a_number_that_the_dtype_cannot_hold_is_refused():
    half = {name: x.astype("float16") for name, x in state().items()}
    with pytest.raises(EshkolError, match="numbers that f16 cannot"):
        exported(tuned(ported(state(), "gemm"), 1e6), half)


def test_old_names_of_a_norm_are_understood():
    old = {name.replace("bias", "beta"): x for name, x in state(seed=1).items()}
    assert_computes(ported(state(), "gemm").with_weights(saved(old)), state(seed=1))


@pytest.mark.parametrize("place", ["shards", "shards/model.safetensors.index.json"])
def test_shards_load(cli, place):
    ported(state(), "gemm")
    Path("shards").mkdir()
    other = state(seed=1)
    files = {name: f"{i}.safetensors" for i, name in enumerate(other)}
    for name, file in files.items():
        saved({name: other[name]}, f"shards/{file}")
    Path("shards/model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert cli(f"load-weights port {place} -o loaded").status == 0
    assert_computes(eshkol_port.load("loaded"), other)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("load-weights port absent.safetensors -o out", "there is no file"),
        ("load-weights port model.onnx -o out", "damaged"),
        ("load-weights port model.bin -o out", "save_model"),
        ("load-weights port port/model.json -o out", "not an index"),
        ("load-weights port outside.json -o out", "not a file beside it"),
        ("load-weights port lacking.json -o out", "has no such tensor"),
        ("export port -o out.onnx --like like.safetensors", "end the output's name"),
        ("export port -o out.safetensors --like like.safetensors --verify", "cannot check"),
        ("export port -o out.safetensors --like like.safetensors --opset 17", "--opset"),
        ("export port -o like.safetensors --like like.safetensors", "already exists"),
    ],
)
def test_bad_input_is_refused(cli, line, words):
    ported(state())
    saved(state())
    Path("model.bin").write_bytes(b"\x80\x02" + bytes(20))
    for name, file in {"outside": "../like.safetensors", "lacking": "like.safetensors"}.items():
        Path(f"{name}.json").write_text(json.dumps({"weight_map": {"w": file}}))
    outcome = cli(line)
    assert (outcome.status, words in outcome.err) == (2, True), outcome.err
    assert not list(Path().glob("out")) + list(Path().glob("out.*"))
