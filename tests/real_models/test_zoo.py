"""The zoo. Narrow copies show the shape of each port, and the smaller models go the whole way."""

import functools
from multiprocessing import get_context

import pytest

import eshkol_port
import zoo
import zoo_models
from eshkol_port.model.checking import check_folder
from support import shape_faults

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore")]

MOST_LINES = {"minilm": 120, "resnet-50": 80}
QUICK_WITH_DYNAMO = ("distilgpt2-cache", "lstm-tagger")


def cases(is_quick, names=zoo_models.ZOO):
    return [
        pytest.param(name, way, marks=[] if is_quick(name, way) else [pytest.mark.exhaustive])
        for name in names
        for way in zoo_models.EXPORTERS
    ]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Each file is made once: a process's second export of an LSTM by dynamo fails."""

    @functools.cache
    def build(name, exporter, narrow, deeper):
        module = zoo_models.source_of(name, narrow=narrow, deeper=deeper)
        return zoo_models.export(name, module, exporter, tmp_path_factory.mktemp("zoo") / "m.onnx")

    return lambda name, exporter, narrow=True, deeper=1: build(
        name, exporter, narrow and bool(zoo_models.ZOO[name].narrow), deeper
    )


@pytest.mark.parametrize(
    ("name", "exporter"),
    cases(
        lambda name, way: (
            "smollm" not in name if way == "torchscript" else name in QUICK_WITH_DYNAMO
        )
    ),
)
def test_a_port_is_short_with_or_without_names_and_its_export_no_larger(
    name, exporter, built, tmp_path
):
    original = built(name, exporter)
    shape = zoo.shape_of(eshkol_port.import_model(original), original, tmp_path)
    assert shape.lines <= MOST_LINES.get(name, 200)
    assert shape.stripped_lines <= 1.5 * shape.lines
    assert abs(shape.exported_lines - shape.lines) <= 0.1 * shape.lines
    assert shape.exported_nodes <= shape.nodes
    inputs = zoo_models.sample(zoo.inputs_of(original))
    exported = eshkol_port.import_model(tmp_path / "export.onnx")
    assert eshkol_port.verify(exported, original, inputs=inputs).passed


@pytest.mark.parametrize(
    ("name", "exporter"),
    cases(lambda name, way: way == "torchscript" and name in ("minilm", "distilgpt2-cache")),
)
def test_check_passes_a_port_and_finds_each_seeded_fault(name, exporter, built, tmp_path):
    original, port = built(name, exporter), tmp_path / "port"
    eshkol_port.import_model(original).save(port)
    found = check_folder(port)
    assert found.of("error") == found.of("warning") == []
    assert shape_faults.missed(port, zoo_models.sample(zoo.inputs_of(original), 3, 7), 30) == []


@pytest.mark.parametrize(
    ("name", "exporter"),
    cases(
        lambda name, way: way == "torchscript" and name in ("resnet-50", "distilgpt2-cache"),
        [name for name, entry in zoo_models.ZOO.items() if entry.depth],
    ),
)
def test_twice_the_layers_add_no_lines(name, exporter, built):
    paths = (built(name, exporter, deeper=n) for n in (1, 2))
    shallow, deep = (eshkol_port.import_model(path).source.count("\n") for path in paths)
    assert deep == shallow


@pytest.mark.parametrize(("name", "exporter"), cases(lambda *_: False, ["lstm-tagger"]))
def test_twice_the_recurrent_layers_add_no_lines(name, exporter, tmp_path):
    with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        jobs = [(name, exporter, deeper, tmp_path / f"{deeper}.onnx") for deeper in (1, 2, 4)]
        paths = pool.starmap(zoo_models.export_deeper, jobs, chunksize=1)
    two, four, eight = (eshkol_port.import_model(path).source.count("\n") for path in paths)
    assert two >= four == eight


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        ("lstm-tagger", "torchscript"),
        ("lstm-tagger", "dynamo"),
        pytest.param("minilm", "dynamo", marks=pytest.mark.exhaustive),
    ],
)
def test_a_small_model_verifies_at_two_sizes_trains_and_exports(name, exporter, built, tmp_path):
    original = built(name, exporter, narrow=False)
    model = eshkol_port.import_model(original)
    assert zoo.verified(model, original) <= 1e-5
    zoo.trained_and_exported(model, original, tmp_path)
