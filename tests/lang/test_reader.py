import codecs
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eshkol_lang.data import (
    Bytevector,
    Char,
    Keyword,
    MutableString,
    Pair,
    Symbol,
    Vector,
    make_list,
)
from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.library.scheme.equivalence import is_equal
from eshkol_lang.syntax.forms import to_datum, to_form
from eshkol_lang.syntax.layout import lay_out
from eshkol_lang.syntax.numerals import simplest
from eshkol_lang.syntax.reader import decode, read
from eshkol_lang.syntax.writer import write

ATOMS = st.one_of(
    st.booleans(),
    st.integers(),
    st.floats(),
    st.fractions().map(simplest),
    st.complex_numbers(),
    st.text(),
    st.text("~{}x\\").map(MutableString),
    st.binary().map(Bytevector),
    st.text().map(Symbol),
    st.text(min_size=1).map(Keyword),
    st.characters(codec="utf-8").map(Char),
)
DATA = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner).map(make_list),
        st.lists(inner).map(Vector),
        st.builds(make_list, st.lists(inner, min_size=1), inner),
    ),
    max_leaves=20,
)


def datum(text):
    (form,) = read(Source("test.esk", text))
    return to_datum(form)


@given(DATA)
def test_reading_what_was_written_gives_it_back(value):
    assert is_equal(datum(write(value)), value)


@given(st.data(), st.booleans())
def test_shared_and_circular_data_read_back_too(data, shared):
    nodes = [Pair(0, 0), Pair(0, 0), Pair(0, 0), Vector([0, 0]), Vector([0, 0])]
    for node in nodes:
        node.restore([data.draw(st.sampled_from([*nodes, 1])) for _ in range(2)])
    text = write(nodes[0], shared=shared)
    assert is_equal(datum(text), nodes[0])
    assert write(datum(text), shared=shared) == text


@given(DATA)
def test_laying_out_a_form_changes_only_its_spaces(value):
    assert is_equal(datum(lay_out(to_form(value))), value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("#xff", 255),
        ("6/4", Fraction(3, 2)),
        ("-.5e1", -5.0),
        ("#:eps", Keyword("eps")),
        ("#| a #| b |# |# #;(c) 1 ; d", 1),
        (r'"a\x41;\n"', "aA\n"),
    ],
)
def test_a_spelling_means_what_the_standard_says(text, value):
    assert datum(text) == value


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + '(größe\r\n "a\r\nb")'.encode(),
        '(größe\r "a\rb")'.encode(),
        '(größe\n "a\nb")'.encode("utf-16"),
    ],
)
def test_byte_order_marks_and_line_endings_do_not_matter(content):
    assert write(datum(decode("test.esk", content).text)) == r'(größe "a\nb")'


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("(define (f x)\n  (+ x 1)\n(define y 2)", "test.esk:1:1"),
        ("(module m\n  (define (f x)\n    (+ x 1)\n  (define y 2))", "test.esk:2:3"),
        ("(let ([x 1)) x)", "test.esk:1:7"),
        ('(display\n "abc)', "test.esk:2:2"),
        ("(a))", "test.esk:1:4"),
    ],
)
def test_an_unbalanced_bracket_is_reported_where_it_opened(text, place):
    with pytest.raises(EshkolError) as caught:
        read(Source("test.esk", text))
    assert str(caught.value.span) == place


@pytest.mark.parametrize(
    "text",
    ["#u8(256)", "#u8(a)", "#1#", "#0=#0#", "#0=", '"~{}"', '"~{a b}"', '"~{(a}"', "#e1e999999"],
)
def test_a_bad_spelling_is_refused(text):
    with pytest.raises(EshkolError):
        read(Source("test.esk", text))
