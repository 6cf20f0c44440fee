import io
from pathlib import Path

import jax
import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput

from eshkol_port.manual import reference
from eshkol_port.repl.editor import Names, converse
from eshkol_port.repl.session import Session


@pytest.fixture
def piped(cli, monkeypatch):
    def run(text):
        monkeypatch.setattr("sys.stdin", io.StringIO(text))
        return cli("repl")

    return run


@pytest.fixture
def typed(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))

    def run(keys):
        with jax.enable_x64(True), create_pipe_input() as keyboard:
            keyboard.send_text(keys + "\x04")
            converse(Session(), input=keyboard, output=DummyOutput())
        return capsys.readouterr().out

    return run


def test_forms_span_lines_and_definitions_last_through_an_error(piped):
    outcome = piped('\ufeff(define (f x)\r\n  (* x 2))\n(car 1)\n(display "a") (f (ones 2)) "b"\n')
    assert (outcome.status, outcome.out) == (2, 'a\n#(2.0 2.0)\n"b"\n')
    assert "car needs a pair" in outcome.err


def test_input_that_ends_inside_a_form_is_reported(piped):
    assert "never closed" in piped("(+ 1\n").err


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("softmax", "(softmax x [axis -1])\n  Exponentials"),
        ("'while", ":max-steps"),
        ("if", "(if test then else)"),
        ("assert-close", "(require eshkol/testing)"),
        ("gradint", "did you mean gradient"),
        ("mine", "(mine a [b 1])\n  My own."),
    ],
)
def test_help_says_what_a_name_means(name, expected, piped):
    assert expected in piped(f";; My own.\n(define (mine a [b 1]) a)\n(help {name})").out


def test_enter_continues_an_open_form_and_the_history_outlasts_the_session(typed, tmp_path):
    assert typed("(+ 1\r2)\r") == "3\n"
    assert "+(+ 1\n+  2)" in (tmp_path / "eshkol-port" / "history").read_text()


def test_names_complete_the_users_own_among_them():
    session = Session()
    session.enter("(define softer 1)")
    found = Names(session.module).get_completions(Document("(+ 1 (soft"), CompleteEvent())
    assert {"softer", "softmax"} <= {completion.text for completion in found}


def test_the_reference_is_what_the_definitions_say():
    folder = Path(__file__).parents[2] / "docs" / "reference"
    written = {page.name: page.read_text("utf-8") for page in folder.iterdir()}
    assert written == reference.pages(), "run make reference"
    assert not [name for name, text in written.items() if "|  |" in text], "a name is undocumented"


def test_a_program_that_ends_inside_a_redirection_leaves_none_behind(cli, piped):
    Path("quit.esk").write_text("(with-output-to-string (lambda () (emergency-exit 3)))")
    assert cli("run quit.esk").status == 3
    assert piped('(display "seen")').out == "seen\n"
