import pytest

from eshkol_lang.errors import EshkolError
from eshkol_lang.syntax.writer import display

TYPES = """(require eshkol/xla eshkol/types)
           (define-type Dense (Record [w : (Tensor f32 [m n])] [b : (Tensor f32 [n])] [k : Nat 3]))
           (define-type Expr (Union (Num Number) (Neg Expr) (Add Expr Expr) Zero))"""


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(Dense :b (ones 1) :w (zeros 1 1))", "(Dense :w #((0)) :b #(1) :k 3)"),
        ("(let ([d (make-Dense (ones 1 1) (ones 1) 5)]) [d.k (Dense? d) (Expr? d)])", "(5 #t #f)"),
        ("(match (Add (Num 1) Zero) [(Num n) n] [(Add (Num a) b) [a (Expr? b)]])", "(1 #t)"),
        ("(if #t (begin (define y 2) y) 0)", "2"),
        ("(equal? (Num 1) (Neg 1))", "#f"),
        ("((jit (lambda (x) (Num? (if (> x 0) (Num x) (Neg x))))) -1.0)", "#f"),
        ("[(broadcast-shape [5 1 3] [4 1]) (Shape? [2 -1]) (DType? f32)]", "((5 4 3) #f #t)"),
        ("(for/fold ([a 0] [b 1]) ([x '(1 2 3)] [y #(10 20)]) (values (+ a x) (* b y)))", "3 200"),
        ('(for*/list ([i 3] :when (odd? i) [c "xy"]) [i c])', "((1 x) (1 y))"),
        ("(for*/fold ([n 0]) ([i (range 3)] [j (range i)]) (+ n 1))", "3"),
        ("(for/list ([row (tensor [[1 2] [3 4]])]) (sum row))", "(3 7)"),
        ("[(for/and ([x '(1 2)]) (> x 1)) (for/or ([x '(1 2 3)]) (and (> x 1) x))]", "(#f 2)"),
        (
            "(do ([i 0 (+ i 1)] [fs '() (cons (lambda () i) fs)]) ((= i 2) ((cadr fs))))",
            "0",
        ),
        (
            "(tree-map + (record :a 1 :b [2 3]) (record :b [10 20] :a #f))",
            "(record :a 1 :b (12 23))",
        ),
        (
            "[(+ (vector 1 2) (vector 1/2 1)) (* 2 (vector 1 2)) (sqrt -4) (truncate -2.5)]",
            "(#(3/2 3) #(2 4) 0+2i -2)",
        ),
    ],
)
def test_values(text, expected, evaluate):
    assert display(evaluate(f"{TYPES} {text}")) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(Dense (ones 2 3) (ones 2))", "n is 3 in Dense's w"),
        ("(Dense (ones 2 3))", "needs a value for its field b"),
        ("(for ([x 'a]) x)", "no sequence"),
        ("(tree-map + [1 2] [1])", "two trees differ"),
        ("(+ (vector 1) (vector 1 2))", "one length"),
        ("(< 1+2i 1)", "needs real numbers"),
    ],
)
def test_errors(text, message, evaluate):
    with pytest.raises(EshkolError, match=message):
        evaluate(f"{TYPES} {text}")
