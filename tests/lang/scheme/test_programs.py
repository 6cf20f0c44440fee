import io
from pathlib import Path

import pytest

from eshkol_lang.errors import EshkolError

SHAPES = """(define-library (my shapes)
              (export area (rename hidden shown) twice)
              (import (scheme base))
              (begin (define hidden 3)
                     (define (area r) (* hidden r r))
                     (define-syntax twice (syntax-rules () [(_ x) (* 2 x)]))))"""


@pytest.mark.parametrize(
    ("imports", "expression", "expected"),
    [
        ("(my shapes)", "[(area 2) shown (twice 4)]", "(12 3 8)"),
        ("(prefix (only (my shapes) area) s:)", "(s:area 1)", "3"),
        ("(rename (my shapes) (area shown) (shown area))", "[area (shown 2)]", "(3 12)"),
        ("(rename (scheme base) (car head) (assoc look))", "(head (look 1 '((1))))", "1"),
        ("core.list.sort (scheme write)", "(sort [2 1] <)", "(1 2)"),
    ],
)
def test_an_import_gives_the_names_that_it_says(imports, expression, expected, written):
    assert written(f"{SHAPES} (import {imports}) {expression}") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(import (my shapes)) hidden", "hidden is not defined"),
        ("(import (except (my shapes) area)) area", "area is not defined"),
        ("(import (only (my shapes) aera))", "does not export aera"),
        ("(import (my shape))", "there is no module my/shape"),
        ("(define-library (bad) (export absent))", "absent is provided but never defined"),
    ],
)
def test_a_library_hides_what_it_does_not_export(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(f"{SHAPES} {text}")


def test_source_comes_from_files_beside_the_one_that_names_them(printed):
    Path("my").mkdir()
    Path("my/shapes.esk").write_text(SHAPES)
    Path("my/a.esk").write_text('(provide a) (include "b.scm") (define a (+ b 1))')
    Path("my/b.scm").write_text("(define b 1)")
    assert printed('(import (my shapes)) (load "my/a.esk") (display [shown a b])') == "(3 2 1)"


def test_a_dot_in_a_modules_name_is_a_slash_unless_it_names_a_folder(printed):
    Path("my").mkdir()
    Path("my/a.esk").write_text("(provide a) (require ../b) (define a (+ b 1))")
    Path("b.esk").write_text("(provide b) (define b 1)")
    assert printed("(require my.a ./b) (display [a b])") == "(2 1)"


@pytest.mark.parametrize("form", ["include", "load"])
def test_a_file_cannot_include_itself(form, printed):
    Path("a.esk").write_text(f'({form} "b.esk")')
    Path("b.esk").write_text(f'({form} "a.esk")')
    with pytest.raises(EshkolError, match="ends up including itself"):
        printed(f'({form} "a.esk")')


def test_main_is_called_once_and_top_level_expressions_do_not_run(printed):
    text = '(display "no") (define (main) (display x)) (begin (define x 1) (set! x 2)) (main)'
    assert printed(text) == "1"


def test_a_main_with_parameters_is_an_ordinary_procedure(printed):
    assert printed("(define (main x) (display x)) (main 5)") == "5"


def test_files_hold_what_was_written(printed):
    text = """(with-output-to-file "f" (lambda () (write '(1 "é"))))
              (append-file "f" " 2")
              (display (call-with-input-file "f" (lambda (p) (let* ([a (read p)]) [a (read p)]))))
              (display (read-u8 (open-binary-input-file "f")))
              (delete-file "f")
              (display (guard (e [(file-error? e) (file-exists? "f")]) (open-input-file "f")))"""
    assert printed(text) == "((1 é) 2)40#f"


def test_the_standard_input_is_read_a_line_at_a_time(printed, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("first\n(1\n 2)"))
    assert printed("(let* ([a (read-line)] [b (read)]) (write [a b (read)]))") == (
        '("first" (1 2) #<eof>)'
    )


@pytest.mark.parametrize(
    "name", ["exit", "getenv", "command-line", "read-file", "with-output-to-file", "delete-file"]
)
def test_code_without_authority_cannot_name_what_reaches_outside(name, evaluate):
    for text in (
        name,
        f"(eval '{name} (environment))",
        f"(import (rename (scheme file) ({name} f))) f",
    ):
        with pytest.raises(EshkolError, match="may not use"):
            evaluate(text)


def test_code_without_authority_finds_the_standard_input_empty(evaluate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("secret"))
    assert evaluate("(eof-object? (read-line))")


@pytest.mark.parametrize(("call", "status"), [("(exit 3)", 3), ("(exit #f)", 1), ("(exit)", 0)])
def test_exit_unwinds_and_sets_the_status(call, status, cli):
    Path("p.esk").write_text(
        f"(guard (e [#t 0]) (dynamic-wind list (lambda () {call}) newline)) (display 1)"
    )
    outcome = cli("run p.esk")
    assert (outcome.status, outcome.out) == (status, "\n")


def test_a_name_too_long_for_a_file_is_refused(cli):
    outcome = cli(f"run {'x' * 300}.esk")
    assert outcome.status == 2
    assert "cannot read" in outcome.err
