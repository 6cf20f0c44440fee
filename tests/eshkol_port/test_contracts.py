"""Each check of `eshkol_port.testing` passes what is right, and fails what is faulty."""

import json
from pathlib import Path

import numpy as np
import pytest

from eshkol_port import import_model, registry, testing
from eshkol_qllm import new_model
from support.optional import flax_nnx
from support.plugins import ACME, site_in

pytestmark = pytest.mark.usefixtures("quickly_compiled")
X = np.float32([[1, -2, 0.5], [0.3, 1, 2]])
BUILT_IN = registry.installed()

CHECKS = {
    "plugin": lambda: testing.check_plugin("acme"),
    "module": lambda: testing.check_module("acme/ops"),
    "operator": lambda: testing.check_operator("com.acme.RowNorm"),
    "manifold": lambda: testing.check_manifold("positive"),
    "optimizer": lambda: testing.check_optimizer("acme-descent"),
    "importer": lambda: testing.check_importer("acme", "m.acme"),
    "exporter": lambda: testing.check_exporter("acme", import_model("m.acme")),
    "reference": lambda: testing.check_reference("acme", "m.acme", {"x": X}),
    "fetcher": lambda: testing.check_fetcher("acme", "acme://m", missing="acme://none"),
}

# The check, some text of the plugin, what replaces it, and the objection.
FAULTS = [
    ("plugin", "acme.parts:write", "acme.parts:written", "exporter acme.* cannot load"),
    ("plugin", "acme.parts:write", "acme.parts:SOURCE", "cannot be called"),
    ("plugin", 'optimizer("acme-descent"', 'optimizer("adam"', "optim and acme both"),
    ("plugin", 'module("acme/ops"', 'module("eshkol/xla"', "core and acme both"),
    ("plugin", 'parts:module"', 'parts:module", prelude=["absent"]', "does not provide it"),
    ("plugin", 'parts:module"', 'parts:module", prelude=["car"]', "language's own hides"),
    ("plugin", "@hookimpl", "import numpy\n@hookimpl", "acme imports numpy"),
    ("module", "x.shape[:-1])", "x.shape[1:])", r"gives f32 \[3\], but its rule says f32 \[4\]"),
    ("module", "return _norm(x)", "return _norm(x).astype('float32')", "gives f32.* says f64"),
    ("module", "x.shape[:-1])", "np.empty(x.shape).shape[:-1])", "fails on a free size"),
    ("module", "-1) / length", "-1) / length**2", "gradient that differs"),
    ("module", "return _norm(x)", "return _norm(x) + np.random.rand()", "other results"),
    ("module", "return _norm(x)", "return _norm(np.asarray(x))", "TracerArrayConversionError"),
    ("module", 'module="acme/ops"', 'module="acme/opps"', "which is no module"),
    ("module", '"""The length of each row."""', "", "no docstring"),
    ("module", "BuiltinModule(ops=[row_norm])", "[row_norm]", "not a BuiltinModule"),
    ("operator", "acme.parts:row_norm", "acme.parts:_norm", "made with @op"),
    ("operator", "x * change", "-x * change", "gradient that differs"),
    ("manifold", "jnp.maximum(abs(x), 1e-6)", "x", "does not contain what project gives"),
    ("manifold", "jnp.maximum(abs(x), 1e-6)", "jnp.exp(x)", "of its own to itself"),
    ("manifold", "x * x * gradient", "x * gradient", "must have inner"),
    ("manifold", "return x * jnp.exp(v / x)", "return x * jnp.exp(v)", "along a small step"),
    ("manifold", "return x * jnp.exp(v / x)", "return x + 1e3 * v", "that advance reaches"),
    ("manifold", "(v / x) ** 2", "abs(v / x)", "four times"),
    ("manifold", "def is_saturated", "def saturated", "lacks is_saturated"),
    ("optimizer", "-rate * gradient", "rate * gradient", "does not descend"),
    ("optimizer", "-rate * gradient", "-rate * gradient.sum()", "update of its shape"),
    ("optimizer", "settings.learning_rate or 1e-3", "0.05", "ignores learning_rate"),
    ("optimizer", '_but("manifolds")', '_but("manifolds", "warmup")', "ignores warmup"),
    ("optimizer", "steps[path] = manifold.adv", "_ = manifold.adv", "off their manifolds"),
    ("importer", '{"w": w})', '{"w": w[::-1].copy()})', "does not match its reference"),
    ("importer", "(matmul x p.w)", "(matmul p.w p.w)", "check refuses"),
    ("importer", "(ValueError, KeyError, TypeError)", "KeyError", "must raise EshkolError"),
    ("importer", 'read", suffixes=[".acme"]', 'read"', "neither by its suffix"),
    ("exporter", "x.tolist()", "x.round(1).tolist()", "does not read back"),
    ("exporter", "x.tolist()", "[[1]]", "the same for other weights"),
    ("exporter", "path.write_text(json", "str(json", "writes nothing"),
    ("reference", '"x": slope @', '"x": 1.1 * slope @', "differs from its finite differences"),
    ("reference", 'return {"length"', 'inputs["x"] *= 2; return {"length"', "changes its inputs"),
    ("reference", 'return {"w": self.w}', "return [self.w]", "weights as arrays by name"),
    ("fetcher", "return Fetched(path,", "return Fetched(str(path),", "no Path that exists"),
    ("fetcher", 'raise EshkolError("file", f"there', 'raise OSError(f"there', "not OSError"),
]


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.acme").write_text(json.dumps({"w": [[0.53, 1.27], [2.04, 0.71], [0.16, 0.94]]}))
    with site_in(tmp_path / "site") as site:
        yield site


@pytest.mark.parametrize("kind", CHECKS)
def test_a_sound_plugin_passes(kind, site):
    site.copy(ACME / "acme")
    CHECKS[kind]()


@pytest.mark.parametrize(("kind", "sound", "faulty", "objection"), FAULTS)
def test_a_faulty_plugin_fails(kind, sound, faulty, objection, site):
    site.copy(ACME / "acme")
    (file,) = (x for x in (site.folder / "acme").glob("*.py") if sound in x.read_text())
    file.write_text(file.read_text().replace(sound, faulty))
    with pytest.raises(AssertionError, match=objection):
        CHECKS[kind]()


@pytest.mark.parametrize(
    ("body", "objection"),
    [
        ("(sum (square (- y t)))", "is no mean"),
        ("(square (- y t))", "must be one float"),
        ("(mean (square (- (round y) t)))", "gradient of 0"),
        ("(mean (* y (stop-gradient y)))", "gradient that differs"),
        ("(mean (log (- y 9)))", "is nan"),
        ("(mean (square (gather y 0)))", "order of the examples"),
    ],
)
def test_a_faulty_loss_fails(body, objection, site):
    parts = "from pathlib import Path\nfrom eshkol_port.plugin import BuiltinModule\n"
    parts += "module = BuiltinModule(file=Path('loss.esk'))"
    site.add("one", "registry.module('m', 'one.parts:module'); registry.loss('l', 'm:l')", parts)
    Path("loss.esk").write_text(f"(require eshkol/xla) (define (l y t) {body})")
    with pytest.raises(AssertionError, match=objection):
        testing.check_loss("l", X, X + 1)


@pytest.mark.parametrize(
    ("parts", "objection"),
    [
        ("def hello(): pass", "needs a docstring"),
        ("def hello(x: int | str): 'Greet.'", "Typer refuses"),
        ("import numpy\ndef hello(): 'Greet.'", "imports numpy"),
    ],
)
def test_a_faulty_command_fails(parts, objection, site):
    site.add("one", "registry.command('hello', 'one.parts:hello')", parts)
    with pytest.raises(AssertionError, match=objection):
        testing.check_command("hello")


@pytest.mark.parametrize(
    ("member", "objection"),
    [
        ("def recognises(self, folder): return True", "folder of another's"),
        ("def recognises(self, folder): return False", "folder that it wrote"),
        ("def reference(self, *_): return InNumpy(Path('other.acme'))", "does not match"),
    ],
)
def test_a_faulty_folder_exporter_fails(member, objection, site):
    parts = f"""
        from acme.parts import InNumpy, Path, write
        class Folder:
            description = "a folder"
            def recognises(self, folder): return (folder / "w.acme").exists()
            def write(self, export, folder): write(export, folder / "w.acme")
            {member}
    """
    site.copy(ACME / "acme")
    site.add("one", "registry.folder_exporter('f', 'one.parts:Folder')", parts)
    Path("other.acme").write_text(json.dumps({"w": [[1, 1]] * 3}))
    with pytest.raises(AssertionError, match=objection):
        testing.check_folder_exporter("f", import_model("m.acme"))


def test_an_op_that_has_only_reverse_mode_is_verified(site):
    site.copy(ACME / "acme")
    text = (file := site.folder / "acme" / "parts.py").read_text().replace("m_jvp", "m_vjp")
    rule = "defvjp(lambda x: (_norm(x), x), lambda x, g: (x * (g / _norm(x))[..., None],))"
    file.write_text(text.replace("defjvps", f"{rule}  #"))
    assert "has no forward mode" in str(testing.assert_gradients(import_model("m.acme")).checks)


def test_what_is_not_installed_fails():
    with pytest.raises(AssertionError, match="is not installed"):
        testing.check_plugin("absent")
    with pytest.raises(AssertionError, match="did you mean adam"):
        testing.check_optimizer("adamm")


def built_in(kind):
    return pytest.mark.parametrize("name", [entry.name for entry in BUILT_IN.all(kind)])


@pytest.mark.full
class TestTheBuiltInPlugins:
    @pytest.mark.parametrize("name", dict.fromkeys(entry.plugin for entry in BUILT_IN.entries))
    def test_registration(self, name):
        testing.check_plugin(name)

    @built_in("command")
    def test_commands(self, name):
        testing.check_command(name)

    @built_in("optimizer")
    def test_optimizers(self, name):
        testing.check_optimizer(name)

    @built_in("manifold")
    def test_manifolds(self, name):
        from eshkol_geometry import Ball, Sphere

        parts = {"product": [(Ball(-1.0), 2), (Sphere(1.0), 2)]}
        curvatures = {"poincare": [-0.5], "lorentz": [-0.5], "sphere": [2.0]}
        testing.check_manifold(name, *(parts | curvatures).get(name, ()))

    @built_in("loss")
    def test_losses(self, name, rng):
        shapes = {"next-token": [(4, 5, 3), (4, 5)], "mse": [(4, 3)] * 2, "binary": [(4, 3)] * 2}
        output, target = shapes.get(name, [(4, 3), (4,)])
        labels = rng.integers(0, 2, target)
        testing.check_loss(name, rng.normal(size=output), labels, is_mean=name != "contrastive")

    @built_in("module")
    def test_modules(self, name):
        keys = {"x": np.array([1, 5]), "keys": np.array([5, 7])}
        pair = {"tensors": [X / 9, X[::-1] / 7], "curvature": -1.0}
        examples = {
            "onnx/ml": {
                "label-columns": {"labels": [1, 2, 3, 4]},
                "look-up": keys | {"values": np.array([0.5, 2]), "default": np.array(1.0)},
                "indicators": {"x": keys["x"], "categories": keys["keys"]},
                "normalize-rows": {"norm": "l2"},
                "pairwise-probabilities": {"scores": X, "slopes": X[0], "offsets": X[1]},
                "pairwise-winner": {"scores": X},
                "tree-ensemble": None,  # Its tables come from an importer.
            },
            "eshkol/geometry": {
                "geodesic-attention": {"curvature": np.array(-0.2)},
                "project-to-ball": {"tensors": [X], "curvature": -1.0},
                "poincare-distance": pair,
                "hyperbolic-distance": pair,
                "projected-distance": pair,
            },
            "eshkol/quantize": {"fake-quantize": None},  # Its gradient passes straight through.
        }
        testing.check_module(name, examples.get(name))

    @pytest.mark.parametrize("name", ["onnx", "safetensors", "eskm"])
    def test_formats(self, name, tiny):
        testing.check_exporter(name, tiny)
        import_model(tiny.with_suffix(".onnx")).export(file := tiny.with_name(f"out.{name}"))
        testing.check_importer("weights" if name == "safetensors" else name, file)

    def test_the_format_of_qllm(self, tmp_path):
        flax_nnx()
        sizes = dict.fromkeys(["dim", "hidden_dim", "vocab_size", "max_seq_len"], 6)
        new_model(sizes | {"num_heads": 1, "num_layers": 1}).export(tmp_path / "q.safetensors")
        testing.check_importer("qllm", tmp_path / "q.safetensors")

    def test_the_portable_folder(self, tiny):
        source = tiny / "model.esk"
        source.write_text(source.read_text().replace("(gelu ", "(relu "))
        testing.check_folder_exporter("portable", tiny)

    @pytest.mark.parametrize("name", ["onnx", "onnx-reference"])
    def test_references_of_onnx(self, name, tiny):
        data = np.load(tiny.with_name("data.npz"))
        inputs = {key: data[key] for key in ("input_ids", "attention_mask")}
        testing.check_reference(name, tiny.with_suffix(".onnx"), inputs)

    def test_the_reference_of_jax(self):
        testing.check_reference("jax", lambda x: x * x.sum(), {"x": X})
