"""What `import_model` does with objects, folders and addresses."""

import json
from dataclasses import replace

import pytest

from eshkol_port import EshkolError, import_model, load, registry, verify
from eshkol_port.files import identify
from eshkol_port.model import importing
from eshkol_port.protocols import Fetched


def test_two_importers_that_take_one_object_are_both_named(monkeypatch):
    plugins = registry.installed()
    rival = replace(plugins.find("importer", "jax"), name="rival", plugin="other")
    monkeypatch.setattr(plugins, "entries", [*plugins.entries, rival])
    with pytest.raises(EshkolError, match="import-jax and other both"):
        import_model(abs)
    with pytest.raises(EshkolError, match="sample inputs"):
        import_model(abs, format="jax")


def test_a_fetched_port_is_loaded_and_no_file_of_code_is_asked_for(tiny, monkeypatch):
    def fetch(subject, place, *, suffixes):
        assert ".onnx" in suffixes
        assert ".pt2" not in suffixes
        return Fetched(tiny, {"revision": "abc"})

    monkeypatch.setattr(importing, "fetch", fetch)
    model = import_model("shelf://owner/name")
    assert (model.source, model._provenance.metadata["revision"]) == (load(tiny).source, "abc")
    with pytest.raises(EshkolError, match="--dequantize does not apply"):
        import_model("shelf://owner/name", dequantize=True)


@pytest.mark.parametrize(("name", "start"), [("a.pt2", b"PK\x03\x04"), ("a.onnx", b"\x7fELF")])
def test_a_folder_cannot_name_code_as_its_original(tiny, name, start):
    (tiny / name).write_bytes(start + bytes(60))
    document = json.loads((tiny / "model.json").read_text())
    document["original"] |= {"path": name, "sha256": identify.sha256(tiny / name)}
    (tiny / "model.json").write_text(json.dumps(document))
    with pytest.raises(EshkolError) as refusal:
        verify(load(tiny), gradients=True)
    assert refusal.value.code == "not-allowed"


def test_a_file_takes_no_samples(tiny):
    with pytest.raises(EshkolError, match="onnx has no option --inputs"):
        import_model(tiny.parent / "tiny.onnx", inputs={})
