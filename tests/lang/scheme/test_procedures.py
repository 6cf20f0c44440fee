import pytest

from eshkol_lang.errors import EshkolError

LISTS = [
    ("[(cadr '(1 2)) (cdddr '(1 2 3)) (third '(a b c)) (car #(7 8))]", "(2 () c 7.0)"),
    ("[(list* 1 2 [3]) (make-list 2 'a) (append [1] 2)]", "((1 2 3) (a a) (1 . 2))"),
    ("[(iota 3) (iota 3 1) (iota 2 1/2 2) (iota -1)]", "((0 1 2) (1 2 3) (1/2 5/2) ())"),
    (
        "[(take [1 2] 5) (drop [1 2] 5) (take-right [1 2] 1) (drop-right [1 2] 1)]",
        "((1 2) () (2) (1))",
    ),
    ("[(last [1 2]) (last-pair '(1 2 . 3)) (list-tail [1 2] 2)]", "(2 (2 . 3) ())"),
    ("(let* ([a [1 2]] [b (list-copy a)]) (list-set! b 0 9) [a b])", "((1 2) (9 2))"),
    ("[(memq 'b '(a b)) (member [1] '(0 (1))) (member 2 [1 3] <)]", "((b) ((1)) (3))"),
    ("[(memv 2.0 [2]) (member 2.0 [2]) (assv 5 '((5 . x))) (assoc 0 '())]", "(#f (2) (5 . x) #f)"),
    ("(alist-set (alist-set '((a . 1)) 'a 2) 'b 3)", "((a . 2) (b . 3))"),
    ("[(fold - 0 [1 2 3]) (fold-right - 0 [1 2 3]) (reduce max [1 3 2])]", "(-6 2 3)"),
    ("[(fold list 0 [1] [2]) (fold-right list 0 [1 2] [3 4])]", "((0 1 2) (1 3 (2 4 0)))"),
    ("(let ([c [10]]) (set-cdr! c c) (map + [1 2] c))", "(11 12)"),
    ("[(any odd? [2 3]) (every < [1 2] [2 2]) (none? odd? []) (find even? [1 4])]", "(#t #f #t 4)"),
    ("[(partition odd? [1 2 3]) (unzip (zip [1 2] '(a b c)))]", "(((1 3) (2)) ((1 2) (a b)))"),
    (
        "[(remove 1 [1 2]) (remove even? [1 2]) (delete-duplicates '((1) 2 (1)))]",
        "((2) (1) ((1) 2))",
    ),
    ("[(sort [3 1 2] >) (sort (vector 2 1) <) (sort [2 2.0 1] <)]", "((3 2 1) #(1 2) (1 2 2.0))"),
    (
        "(sort '((1 a) (0 b) (1 c) (0 d) (1 e)) (lambda (p q) (< (car p) (car q))))",
        "((0 b) (0 d) (1 a) (1 c) (1 e))",
    ),
    (
        "[((compose - *) 2 3) (((curry2 -) 5) 1) ((flip -) 5 1) ((partial list 1) 2)]",
        "(-6 4 -4 (1 2))",
    ),
    ("(stream-take (stream-filter odd? (stream-map square (stream-from 1))) 3)", "(1 9 25)"),
]
VECTORS = [
    ("[(vector-length #(#(1 2) #(3 4))) (vector-ref #(#(1 2) #(3 4)) 1)]", "(4 #(3.0 4.0))"),
    ("[(vector-map + #(1 2) (vector 1 2 3)) (vector-append #(1) #(a))]", "(#(2.0 4.0) #(1.0 a))"),
    ("(let ([v (vector 1 2 3 4)]) (vector-copy! v 1 v 0 3) (vector-fill! v 0 3) v)", "#(1 1 2 0)"),
    ("(let ([v #(1 2 3)]) (vector-set! v 0 5) (vector-fill! v 0 2) v)", "#(5.0 2.0 0.0)"),
    ("(map equal? [#(1 2) #(#(1)) #(1)] [(vector 1 2) (vector (vector 1)) #(1 1)])", "(#t #t #f)"),
    ("[(equal? (vector 1) (vector 1.0)) (equal? #(1) 1) (eqv? 0.0 -0.0)]", "(#f #f #f)"),
    ("(let ([b (bytevector 1 2 3)]) (bytevector-copy! b 0 #u8(9)) b)", "#u8(9 2 3)"),
    ('[(string->utf8 "λ") (utf8->string #u8(65 206 187) 1)]', '(#u8(206 187) "λ")'),
]
TEXT = [
    (
        '(let ([s (string-copy "abcde")]) (string-set! s 0 #\\X) (string-copy! s 3 "YZ") s)',
        '"XbcYZ"',
    ),
    (
        '[(substring "hello" 1 3) (string-map char-upcase "aß") (string-upcase "ß")]',
        '("el" "Aß" "SS")',
    ),
    ('[(string<? "a" "b" "b") (string-ci=? "Ab" "aB") (equal? "a" (string #\\a))]', "(#f #t #t)"),
    ('[(string-split "a,,b" #\\,) (string-join ["a" "b"] ", ")]', '(("a" "" "b") "a, b")'),
    ('[(string-index "abc" "z") (string-find "abc" #\\a) (string-count "aaaa" "aa")]', "(-1 0 2)"),
    ("[(digit-value #\\٤) (digit-value #\\a) (char->integer #\\A)]", "(4 #f 65)"),
    ('(format "~a ~s ~x ~6,2f~~~%" "a" "b" 255 3.14159)', r'"a \"b\" ff   3.14~\n"'),
]
NUMBERS = [
    ("[(log10 1000) (log2 8) (cbrt -8) (exp2 3) (log10 0)]", "(3.0 3.0 -2.0 8.0 -inf.0)"),
    ("[(negate 2) ((negate odd?) 2)]", "(-2 #t)"),
    ("[(gcd 32 -36) (gcd) (lcm 32.0 -36) (denominator 0.5) (numerator 6/4)]", "(4 0 288.0 2.0 3)"),
    ("[(rationalize 3/10 1/10) (rationalize -3.14 0.01) (rationalize 1 2)]", f"(1/3 {-22 / 7} 0)"),
    ("(call-with-values (lambda () (exact-integer-sqrt 17)) list)", "(4 1)"),
    ("(call-with-values (lambda () (truncate/ -5 2)) list)", "(-2 -1)"),
    ("[(number->string -255/2 16) (number->string 3.0)]", '("-ff/2" "3")'),
    ('[(string->number "ff" 16) (string->number "0") (string->number "1x")]', "(255 0 #f)"),
    ("[(bitwise-xor 12 10) (arithmetic-shift -5 -1) (bit-count -1)]", "(6 -3 -1)"),
    ("(map magnitude [(make-rectangular 3 4) -2 (make-polar 2 0)])", "(5.0 2 2)"),
]
TABLES = [
    (
        """(define h (hash 'a 1))
           (for-each (lambda (key) (hash-set! h key key)) [1 1.0 #t "s" [1 "x"] #(1 2) +nan.0])
           (hash-remove! h 'a)
           (map (lambda (key) (hash-ref h key 'none))
                ['a 1 1.0 #t (string #\\s) [1 (string #\\x)] (vector 1 2) (/ 0.0 0.0)])""",
        '(none 1 1.0 #t "s" (1 "x") #(1.0 2.0) +nan.0)',
    ),
    (
        "(let ([h (hash)]) (hash-table-update!/default h 'n - 1) (hash-table->alist h))",
        "((n . -1))",
    ),
]
PORTS = [
    (
        """(define p (open-input-string "(a . 1) x\\nline\\nrest"))
           (list (read p) (peek-char p) (read-line p) (read-string 4 p) (read p) (read p))""",
        '((a . 1) #\\space " x" "line" rest #<eof>)',
    ),
    (
        '(with-output-to-string (lambda () (write \'a) (printf " %d ~a" 1) (printf "%3d" 2)))',
        '"a %d 1  2"',
    ),
    (
        """(define p (open-output-bytevector))
           (write-u8 200 p)
           (read-bytevector 5 (open-input-bytevector (get-output-bytevector p)))""",
        "#u8(200)",
    ),
    ('(guard (e [(read-error? e) 0]) (read (open-input-string "(a")))', "0"),
    ("(let ([c [1 2]]) (set-cdr! (cdr c) c) c)", "#0=(1 2 . #0#)"),
]


@pytest.mark.parametrize(("text", "expected"), LISTS + VECTORS + TEXT + NUMBERS + TABLES + PORTS)
def test_a_call_has_its_value(text, expected, written):
    assert written(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(map car 5)", "map needs a list, got 5"),
        ("(sort < [2 1])", "sort needs a list, got #<procedure>"),
        ("(caddr [1 2])", r"caddr needs more elements, got \(1 2\)"),
        ("(vector-ref (vector 1) -1)", "vector-ref got index -1 for 1 element"),
        ('(substring "abc" 2 1)', "substring got the range 2 to 1 for 3 elements"),
        ('(string-set! "abc" 0 #\\x)', "make one with string-copy"),
        ("(memq 0 '#0=(1 2 . #0#))", "memq needs a list"),
        ("(make-vector 1e12)", "make-vector needs a count from 0"),
        ('(format "~a ~a" 1)', "got 1 value, too few"),
        ('(format "~q" 1)', "no directive ~q"),
        ("(display 1 (current-input-port))", "display needs a text output port"),
    ],
)
def test_a_mistake_gets_a_message(text, expected, evaluate):
    with pytest.raises(EshkolError, match=expected):
        evaluate(text)


@pytest.mark.parametrize(
    ("body", "slope"),
    [
        ("(apply + (iota 3 x x))", 6),
        ("(car (sort [5.0 (* x x) 9.0] <))", 4),
        ("(hash-ref (hash 'k (* 3 x)) 'k)", 3),
        ("(force (delay (magnitude (real-part (* -4 x)))))", 4),
        ("(match (vector-map * (vector x) #(5)) [(vector y) y])", 5),
        ("(let ([p (make-parameter 0)]) (parameterize ([p (* 7 x)]) (p)))", 7),
    ],
)
def test_a_derivative_passes_through_data(body, slope, evaluate):
    assert evaluate(f"(gradient (lambda (x) {body}) 2.0)") == pytest.approx(slope)


@pytest.mark.parametrize(
    ("start", "read", "change"),
    [
        ("(hash 'k 1)", "(hash-ref it 'k)", "(hash-set! it 'k 2) (f one)"),
        ("(bytevector 1)", "(bytevector-u8-ref it 0)", "(bytevector-u8-set! it 0 2) (f one)"),
        ("(make-parameter 1)", "(it)", "(parameterize ([it 2]) (f one))"),
        ("1", "(eval 'it)", "(set! it 2) (f one)"),
    ],
)
def test_compiled_code_sees_a_change(start, read, change, written):
    program = f"""(require eshkol/xla)
                  (define-values (it one) (values {start} (ones 1)))
                  (define f (jit (lambda (x) (* x {read}))))
                  [(f one) (begin {change})]"""
    assert written(program) == "(#(1.0) #(2.0))"
