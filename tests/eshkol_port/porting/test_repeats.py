"""Repeated layers become one function and a fold, and keep their values however they differ."""

import onnx
import pytest

from eshkol_import_onnx import backend
from onnx_graphs import stripped
from support.builder import Builder
from support.models import assert_same_outputs, export, port, run_onnxruntime
from support.seeds import check_each
from support.stacks import IRREGULAR, NAMINGS, REGULAR, Stack

pytestmark = pytest.mark.usefixtures("quickly_compiled")


def network(seed, depth, naming="list", quirks=()):
    outputs = Stack(g := Builder(seed), depth, naming, quirks).outputs
    return g.model(**outputs), g.feed(b=2, t=3, p=1)


def source_of(original):
    return backend.prepare(original).model.source


def check(seed, folder):
    g = Builder(seed)
    quirks = g.random.sample(REGULAR + IRREGULAR, g.pick(0, 1, 2, 3))
    original, feed = network(seed, g.pick(2, 3, 5), g.pick(*NAMINGS), quirks)
    model, expected = port(original, folder), run_onnxruntime(original, feed)
    assert_same_outputs(model(feed), expected, 1e-4)
    exported = export(model, folder)
    assert_same_outputs(run_onnxruntime(exported, feed), expected, 1e-4)
    for part in ("input", "initializer"):
        names = ([each.name for each in getattr(m.graph, part)] for m in (original, exported))
        assert len({(tuple if part == "input" else frozenset)(each) for each in names}) == 1


@pytest.mark.parametrize(
    "seeds",
    [
        range(6),
        pytest.param(range(6, 30), marks=pytest.mark.full),
        pytest.param(range(30, 600), marks=pytest.mark.exhaustive),
    ],
)
def test_layers_that_differ_in_any_way_keep_their_values(seeds, tmp_path):
    check_each(seeds, lambda seed: check(seed, tmp_path))


@pytest.mark.parametrize(
    ("naming", "quirk"),
    [*((naming, None) for naming in NAMINGS), *(("list", quirk) for quirk in REGULAR[:6])],
)
def test_twice_the_layers_add_no_lines(naming, quirk):
    seed = len(f"{naming}{quirk}")
    shallow, deep = (source_of(network(seed, depth, naming, [quirk])[0]) for depth in (4, 8))
    assert shallow.count("(fold") == 1
    assert deep.count("\n") == shallow.count("\n")


@pytest.mark.parametrize(
    ("naming", "listed"),
    [("list", " p.layers)"), ("stems", "(numbered p.encoder 'block_)"), ("flat", " p.layers)")],
)
def test_the_weights_of_a_fold_keep_their_names_where_a_list_can(naming, listed):
    assert listed in source_of(network(0, 3, naming)[0])


def test_layers_whose_results_are_stacked_still_fold():
    assert source_of(network(1, 4, quirks=["stacked"])[0]).count("(fold-map") == 1


def test_a_layer_with_another_number_passes_it_to_the_same_function():
    source = source_of(network(1, 4, quirks=["scale"])[0])
    assert (source.count("(fold"), source.count("0.25"), "factor" in source) == (1, 1, True)


def test_a_cache_is_a_list_inside_and_keeps_its_names_outside(tmp_path):
    original, feed = network(2, 3, quirks=["cache"])
    model = port(original, tmp_path)
    assert "(List (Record [key : (Tensor f32 [b p_size 4])]) 3)" in model.source
    assert model.input_names == list(feed)
    assert list(model(feed)) == [output.name for output in original.graph.output]


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_the_nodes_and_their_names_change_no_structure(seed):
    original, _ = network(seed, 4, quirks=["cache"])
    (shuffled := onnx.ModelProto()).CopyFrom(original)
    shuffled.graph.node.sort(key=lambda node: node.output[0][::-1])
    assert source_of(shuffled) == source_of(original)
    assert source_of(stripped(original)).count("(fold-map") == 1
