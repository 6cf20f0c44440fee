import contextlib
import itertools
import random

import pytest

from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.procedures import Control, Primitive
from eshkol_lang.interpreter import Interpreter
from eshkol_lang.library import scheme

SAMPLES = """
(list 0 1 -1 300 2.0 -2.5 1/2 (expt 10 5000) +nan.0 +inf.0 1+2i #t #f (void) 'a :k #\\a
      "" "~a" (string #\\b) '() [1 2] '(1 . 2) '((a . 1)) [#\\a] '#0=(1 . #0#) (vector)
      (vector 1 'a) #(1 2) #(#(1 2) #(3 4)) (bytevector 1 255) (hash 1 2) (record :a 1) (delay 1)
      (eof-object) list (lambda (x) x) (open-input-string "a (") (open-output-string)
      (open-input-bytevector #u8(1)) (open-output-bytevector))
"""
PROCEDURES = {
    name: value
    for name, value in scheme.VALUES.items()
    if isinstance(value, Primitive | Control) and not name.startswith("%")
}


def test_no_argument_makes_a_procedure_fail_in_python(evaluate):
    chance = random.Random(0)
    samples = list(evaluate(SAMPLES))
    for name, procedure in PROCEDURES.items():
        if name in ("set-car!", "set-cdr!", "list-set!"):  # They would spoil the samples.
            continue
        singles = ([each] for each in samples)
        several = (chance.choices(samples, k=chance.randint(2, 4)) for _ in range(40))
        for arguments in itertools.chain([[]], singles, several):
            with contextlib.suppress(EshkolError):
                machine.call(procedure, *arguments)


def test_every_public_procedure_says_what_it_does():
    assert not [n for n, each in PROCEDURES.items() if not getattr(each, "primitive", each).doc]


def test_the_public_compilers_core_modules_can_be_required():
    text = "(require stdlib core.list.sort core.list.higher_order core.functional.curry core.io)"
    Interpreter().load(Source("test.esk", text))


def test_a_long_list_needs_no_stack(evaluate):
    text = """(define items (reverse (iota 30000)))
              (define sorted (sort (append items '()) <))
              (and (equal? sorted (fold-right cons '() (map values sorted)))
                   (string-length (format "~a" (take sorted 10))))"""
    assert evaluate(text) == len("(0 1 2 3 4 5 6 7 8 9)")


@pytest.mark.parametrize("wrap", ["list", "vector"])
def test_deep_nesting_is_printed_read_compared_and_hashed(wrap, evaluate):
    text = f"""(define deep (fold (lambda (inner _) ({wrap} inner)) 'core (iota 20000)))
               (define copy (read (open-input-string (format "~s" deep))))
               (and (equal? deep copy)
                    (hash-ref (hash deep 1) copy)
                    (guard (e [#t 2]) (+ deep 1)))"""
    assert evaluate(text) == 2
