"""Each op of a portable export gives what ONNX Runtime gives for the original."""

import re

import jax
import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose

import eshkol_port
from eshkol_export_portable.source import helpers
from eshkol_export_portable.writers import WRITERS
from eshkol_lang.errors import Source
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.syntax.forms import Atom, Group, Name, names_in, starts_with
from eshkol_lang.syntax.reader import read
from support.models import SHARED, handwritten, needs_shared, run_onnxruntime
from support.portable_cases import CASES, HANDWRITTEN, SIZES, build, feed_for
from support.public_dialect import run_portable


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """By case: the model, its export, and the judge."""
    found = {}
    for name, case in CASES.items():
        folder = tmp_path_factory.mktemp(name)
        onnx.save(original := build(case), folder / "model.onnx")
        model = eshkol_port.import_model(folder / "model.onnx")
        model.export(folder / "out", portable=True)
        found[name] = model, folder / "out", original
    folder = tmp_path_factory.mktemp("source")
    model = eshkol_port.load(handwritten(folder, HANDWRITTEN))
    model.export(folder / "out", portable=True)
    return found | {"handwritten": (model, folder / "out", None)}


@pytest.mark.parametrize("narrow", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("name", [*CASES, "handwritten"])
def test_the_ops_agree_at_two_sizes(name, narrow, exported, quickly_compiled):
    model, folder, original = exported[name]
    for sizes in SIZES if original else SIZES[1:]:
        feed = feed_for(CASES.get(name, "float[N,S,4] x, int64[N,2] k"), sizes)
        expected = run_onnxruntime(original, feed) if original else model(feed)
        with jax.enable_x64(True):
            actual = run_portable(folder, feed, narrow=narrow)
        for y, (output, wanted) in zip(actual, expected.items(), strict=True):
            wanted = np.atleast_1d(wanted).astype(float)
            assert_allclose(y, wanted, 1e-5, 1e-5, err_msg=output, strict=True)


def test_the_cases_use_every_writer_and_every_helper(exported):
    used = set().union(*(model._graph.ops() for model, _, _ in exported.values()))
    assert WRITERS.keys() - used == set()
    texts = "".join((folder / "model.esk").read_text() for _, folder, _ in exported.values())
    assert [name for name, helper in helpers().items() if helper.text not in texts] == []


def walk(form):
    yield form
    for item in form.items if isinstance(form, Group) else ():
        yield from walk(item)


def bound_in(form):
    if starts_with(form, "define") or starts_with(form, "lambda"):
        return [
            *names_in(form.items[1]),
            *([form.items[1].tail.text] if form.items[1].tail else []),
        ]
    if starts_with(form, "let") or starts_with(form, "let*"):
        return [binding.items[0].text for binding in form.items[1].items]
    return []


@pytest.fixture(scope="module")
def forms(exported):
    texts = [(folder / "model.esk").read_text("ascii") for _, folder, _ in exported.values()]
    paragraphs = {paragraph for text in texts for paragraph in text.split("\n\n")}
    return [part for text in paragraphs for form in read(Source("", text)) for part in walk(form)]


def test_the_source_has_only_the_public_syntax_and_shadows_nothing(forms):
    assert {form.opener for form in forms if isinstance(form, Group)} == {"("}
    assert not any(re.search("[.:]", form.text) for form in forms if isinstance(form, Name))
    assert {type(form.value) for form in forms if isinstance(form, Atom)} <= {int, float, str, bool}
    lets = [form.items[1].items for form in forms if starts_with(form, "let")]
    assert {len(bindings) for bindings in lets} == {1}  # The public `let` binds in sequence.
    bound = {name for form in forms for name in bound_in(form)}
    assert bound & set(Interpreter().standard_names()) == set()


@needs_shared
def test_every_name_is_local_or_listed(forms):
    text = "".join(
        (SHARED / "eshkol" / f"{n}.md").read_text("utf-8") for n in ("dialect", "formats")
    )
    text = re.sub(r"## Conflicts.*?(?=# Upstream file)", "", text, flags=re.DOTALL)
    listed = set(re.findall(r"[^\s()`]+", " ".join(re.findall("`(.*?)`", text, re.DOTALL))))
    for family in re.findall(r"`tensor-` \+ (.*)", text):
        listed |= {f"tensor-{word}" for word in re.findall(r"[a-z]+", family)}
    # The list takes R7RS as read. These are the parts of it that its example programs use.
    standard = {"<", ">", "append", "assoc", "cadr", "car", "cddr", "cdr", "else", "for-each"}
    standard |= {"map", "modulo", "null?", "quotient"}
    programs = [
        Source("", p.read_text("utf-8")) for p in (SHARED / "eshkol").glob("programs/*.esk")
    ]
    assert standard <= {name for each in programs for form in read(each) for name in names_in(form)}
    bound = {name for form in forms for name in bound_in(form)}
    used = {form.text for form in forms if isinstance(form, Name)}
    assert used - bound - listed - standard <= {"quote", "f64"}
