import codecs
import re
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eshkol_lang.errors import EshkolError, Source
from eshkol_lang.syntax import formatter
from eshkol_lang.syntax.formatter import format_file
from eshkol_lang.syntax.forms import Atom, Group
from eshkol_lang.syntax.layout import WIDTH, Comment, flat, lay_out, must_break
from eshkol_lang.syntax.reader import read, read_from, tokens
from support.models import SHARED, needs_shared

ROOT = Path(__file__).parents[2]
SOURCE_FOLDERS = "examples", "lang", "plugins", "qllm", "tests"

HEADS = [
    *("define", "lambda", "let", "let*", "if", "cond", "case", "match", "do", "when", "for/fold"),
    *("->", "handler", "define-handler", "define-effect", "with-handler", "return"),
    *("guard", "module", "begin", "syntax-rules", "provide", "f", "a-long-name-of-a-function"),
]
ATOMS = [
    *("x", "@x", "...", ":", "=>", "else", ":k", "#:k", ":when", "1e-5", "#true", "#x1F"),
    *("#\\(", "#\\;", "#\\ ", "|a\\x20;b|", '"\\x41;;"', '"~{x}"'),
    *("!", "{A, b}", "{A}", "Int", ":where", "->"),
    *("()", "#u8(1 2)", '"two\n lines"', "n" * 30, "n" * 60, "n" * 97),
]
COMMENTS = ["; a \n", ";; b\n", "; " + "c" * 50 + "\n", "#| d |#", "#| e\n #| f |# |#", "#;g"]
GAPS = [" "] * 12 + ["\n", "\n\n", "\n\n\n\t", "\n   "]


def written_form(random, depth, comments):
    """Return a form as nobody would write it, with gaps and comments between all its tokens."""

    def gap():
        comment = random.choice(COMMENTS) + gap() if random.random() < comments else ""
        return random.choice(GAPS) + comment

    def inner():
        return written_form(random, depth - 1, comments)

    if depth == 0 or random.random() < 0.3:
        return random.choice(ATOMS)
    if random.random() < 0.1:
        return random.choice(["'", "`", ",", ",@", f"#;{gap()}{inner()}"]) + gap() + inner()
    opener, closer = random.choice([("(", ")")] * 4 + [("[", "]"), ("{", "}"), ("#(", ")")])
    items = [random.choice(HEADS)] * random.randrange(2)
    items += [inner() for _ in range(random.randrange(5))]
    if items and opener != "#(" and random.random() < 0.1:
        items += [".", inner()]
    return opener + "".join(gap() + item for item in items) + gap() + closer


def written_files(comments):
    def written(random):
        return " ".join(written_form(random, 4, comments) for _ in range(2))

    return st.randoms(use_true_random=True).map(written)


def formatted(text):
    return format_file("test.esk", text.encode()).decode()


def only_form(text):
    return next(read_from(Source("test.esk", text), 0, as_data=True))


def spellings(text):
    found = tokens(Source("test.esk", text))
    return [span.text.rstrip() if kind == "comment" else span.text for kind, span in found]


def check_formatting(text):
    result = formatted(text)
    assert spellings(result) == spellings(text)
    assert formatted(result) == result
    for line in result.split("\n"):
        assert len(line) <= WIDTH or re.search(r'(^| |[(\[{\'`,@]);|#\||\|#|"two|lines"', line)
    return result


@settings(max_examples=100)
@given(st.one_of(written_files(0), written_files(0.05), written_files(0.3)))
def test_formatting_keeps_the_data_tokens_and_comments_within_the_width_and_is_final(text):
    result = check_formatting(text)
    assert [*map(flat, read(Source("", result)))] == [*map(flat, read(Source("", text)))]


@settings(max_examples=30)
@given(written_files(0))
def test_what_the_printer_prints_is_already_formatted(text):
    for form in read(Source("test.esk", text)):
        printed = lay_out(form) + "\n"
        assert formatted(printed) == printed


@pytest.mark.parametrize("folder", SOURCE_FOLDERS)
def test_the_projects_own_source_formats(folder):
    for path in (ROOT / folder).rglob("*.esk"):
        check_formatting(path.read_text("utf-8"))


@needs_shared
def test_the_shared_programs_format():
    for path in SHARED.rglob("*.esk"):
        check_formatting(path.read_text("utf-8"))


LAYOUTS = """
(define (block p
               [x : (Tensor f32 [batch length 768])]
               [past : (List (Record [key : (Tensor f32 [batch 12 past_length 64])]
                                     [value : (Tensor f32 [batch 12 past_length 64])])
                             6)])
  (let* ([[query key value] (split (linear (layer-norm x p.ln_1 :eps 1e-5) p.attention.c_attn)
                                   [768 768 768]
                                   :axis -1)]
         [x (fold (lambda (x layer) (encoder-layer layer x mask))
                  (embeddings p.embeddings input_ids token_type_ids)
                  p.encoder.layer)])
    (fold-map (lambda (x layer past) (decoder-layer layer x past attention_mask position_ids))
              x
              p.h
              past)))

(let refine ([e mean] [turns 0])
  :max-steps 20
  (if (< (abs (miss e)) 1e-12)
      e
      (refine (- e (/ (miss e) (slope e))) (+ turns 1))))

(do ([i 0 (+ i 1)]
     [j 1 (* j 2)])
    ((= i 10) j)
  (when (odd? i)
    (display i)))

(guard (e [(string? e) => display]
          [else
           (log e)
           #f])
  (match e
    [(list 'dense in out) :when (< in out) `(widens ,in ,@out . rest)]
    [_ (cond [a 1]
             [else 2])]))

(define-syntax swap!
  (syntax-rules ()
    [(_ a b ...) (let ([t a]) (set! a b) ...)]))

(define-record-type point
  (make-point x)
  point?
  (x point-x))

(with-output-to-file path
  (lambda ()
    (display 1)
    (newline)))

(define letters
  '(alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi omicron pi rho sigma
    tau upsilon phi chi psi omega))

(a-function-with-a-name-so-long-that-aligning-leaves-no-room
 (an-argument that needs more than the rest of the line)
 :stride [2 2] :padding [[1 1] [0 0]])

(define (noise n) : {Random State} (Tensor f32 [n])
  :where (> n 0)
  (randn [n]))

(define (roll [sides : Int :where (> sides 0)]) : Int !{Random, State}
  (map (lambda (x) : {Random} Int (draw x))
       (lambda (x) !{Random} (draw x))
       (lambda (x) : !{Random} Int
         :where (> x 0)
         (draw x))))

(define (noisy-product [left : (Tensor f32 [m k])] [right : (Tensor f32 [k n])])
  : {Random} (Tensor f32 [m n])
  (dropout (matmul left right) 0.1))

(define (noisy-product [left : (Tensor f32 [m k])] [right : (Tensor f32 [k n])])
  : Any !{Random, (State Int), e}
  (dropout (matmul left right) 0.1))

(define (apply-twice [step : (-> (Tensor f32 [batch length width])
                                 (Tensor f32 [batch length length])
                                 {State e} (Tensor f32 [batch length width]))]
                     [stop : (-> (Tensor f32 [batch length width])
                                 (Tensor f32 [batch length length])
                                 Bool !{State})]
                     [x : (Tensor f32 [batch length width])
                        :where (and (> batch 0) (> length 0) (= (remainder width 64) 0))])
  !{State, e}
  (step (step x)))

(define-effect Tape (watch x) (release x))

(define-effect Distributed
  [(replica-index) 0]
  [(replica-count) 1]
  (all-reduce tree)
  (broadcast tree source))

(define-handler (counting start)
  :state [count start]
  [(get) resume (resume count)]
  [(put value) resume
   (when (< value count)
     (error "the count went down"))
   (resume (void) value)]
  [(return value)
   (let ([total (+ count 1)])
     (values value total))]
  [Random -> (seeded (let ([seed (* 2 start)])
                       (+ seed 1)))])

(define-handler quiet
  [Random -> deterministic-mode])

(with-handler (handler :state [n 0]
                       [(yield item) resume (set! next resume) item]
                       [(return _) n])
  (with-handler (handler [Random -> quiet]) (thunk)))
"""


@pytest.mark.parametrize("text", LAYOUTS.strip().split("\n\n"), ids=lambda text: text[1:15])
def test_a_form_has_one_layout_however_it_was_written(text):
    assert formatted(" ".join(text.split())) == text + "\n"
    assert lay_out(only_form(text)) == text


@pytest.mark.parametrize("form", ["Int", "x", "(List Int)", "(-> Int Int)"])
def test_what_looks_like_a_type_after_a_row_is_one_unless_it_is_the_whole_body(form):
    assert formatted(f"(define (f) : {{e}} {form} 1)") == f"(define (f) : {{e}} {form}\n  1)\n"
    assert formatted(f"(define (f) : {{e}} {form})") == f"(define (f) : {{e}}\n  {form})\n"


@pytest.mark.parametrize("form", ["(show x)", "1", '"Text"', "#t", "'X", "()", ":where (g)"])
def test_any_other_form_after_a_row_starts_a_line(form):
    assert formatted(f"(define (f) : {{e}} {form} 1)") == f"(define (f) : {{e}}\n  {form}\n  1)\n"


@pytest.mark.parametrize("text", ["{A, B}", "{A,B}", "{A ,B}", "{A , B}"])
def test_a_comma_in_a_row_follows_the_effect_before_it(text):
    assert formatted(f"(-> R ! {text})") == "(-> R !{A, B})\n"


@pytest.mark.parametrize(
    "text",
    [
        "`(f {Random ,effect})",
        "{#\\a ,b}",
        "(! {a})",
        "(handler (car problems) [1 2])",
        "(define (f) : {e} ; why\n  Int\n  1)",
        "(define (f) : {e}\n  x\n  #;y)",
    ],
)
def test_what_only_resembles_an_annotation_or_a_handler_is_left_alone(text):
    assert formatted(text) == text + "\n"


def test_comments_stay_beside_their_code():
    before = """\
        #!/usr/bin/env eshkol-port


        (define a 1) ; one
        (define bcd 2)     ; two,
                           ; and more
        (let ( ;; first
        (a #| inline |# 1)

              ;; about b
        (b #;2 3)) (f a ; why
        b) ; last
        )"""
    after = """\
        #!/usr/bin/env eshkol-port

        (define a 1)   ; one
        (define bcd 2) ; two,
                       ; and more
        (let (;; first
              (a #| inline |# 1)

              ;; about b
              (b #;2 3))
          (f a  ; why
             b) ; last
          )
        """
    assert formatted(dedent(before)) == dedent(after)


def test_a_module_is_printed_in_paragraphs_with_its_comments():
    module = only_form("(module m (require a) (provide f) (define (f) 1) (define (g) 2))")
    commented = Group((*module.items[:-1], Atom(Comment("Two.")), module.items[-1]))
    assert lay_out(commented) == dedent("""\
        (module m
          (require a)
          (provide f)

          (define (f)
            1)

          ;; Two.
          (define (g)
            2))""")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("(f (let ([x 1]) x))", True), ("(lambda (x) (if x 1 2))", False), ("'(let () x)", False)],
)
def test_a_form_must_break_if_it_holds_a_body(text, expected):
    assert must_break(only_form(text)) == expected


@pytest.mark.parametrize("level", ["(function _)", "(_)", "(let ([x _]) x)", "(if a b _)"])
def test_deep_nesting_stays_within_the_width(level):
    before, after = level.split("_")
    form = only_form(before * 200 + "x" + after * 200)
    text = lay_out(form)
    assert max(map(len, text.split("\n"))) <= WIDTH
    assert flat(only_form(text)) == flat(form)


def test_the_work_is_linear_in_the_number_of_bindings():
    def calls(count):
        form, events = only_form(f"(let* ({'[x (f x :k 1)]' * count}) x)"), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            lay_out(form)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 4.1 * calls(50)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"", b""),
        (b" \n\n", b""),
        (b"\t(f\tx)", b"(f x)\n"),
        (b'(f  "a\r\nb") ; c\r\n', b'(f "a\r\nb") ; c\r\n'),
        (b"; c\r(f  x)\r", b"; c\n(f x)\n"),
        (codecs.BOM_UTF8 + b"(f  x)", codecs.BOM_UTF8 + b"(f x)\n"),
        ("(λ  x)\r\n".encode("utf-16"), "(λ x)\r\n".encode("utf-16")),
    ],
)
def test_a_file_keeps_its_encoding_and_line_endings(before, after):
    assert format_file("test.esk", before) == after


@pytest.mark.parametrize("wrong", ["(f y)", "[f x]", "(f x"])
def test_a_layout_that_reads_differently_is_refused(wrong, monkeypatch):
    monkeypatch.setattr(formatter, "render", lambda _: wrong)
    with pytest.raises(EshkolError, match="would change its meaning"):
        formatted("(f x)")
