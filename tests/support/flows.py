"""Branches and loops written by hand, each with the same in plain NumPy."""

import numpy as np

from eshkol_port import load
from support.models import handwritten

SIGNATURE = "(forward p [x : (Tensor f32 [n])] [k : (Tensor i64 [])])"
FEEDS = [
    {"x": np.float32(x), "k": np.array(k)}
    for x, k in [([3, 4], 2), ([0.25, -0.5, 0.125], 0), ([-9], 5), ([2, 40, 1, -1], 3)]
]


def halved(x, limit=1):
    while np.linalg.norm(x) > limit:
        x = x / 2
    return x


def collatz_steps(n):
    return 0 if n == 1 else 1 + collatz_steps(3 * n + 1 if n % 2 else n // 2)


def first_above(x, limit):
    return next((i for i, each in enumerate(x) if each > limit), -1)


def late_exit(x, k):
    for _ in range(k):
        if (x := x * 2).max() > 20:
            return -x
    return x


CASES = {
    "if": ("(if (> (sum x) 0) (* x 2) (- x))", lambda x, k: x * 2 if x.sum() > 0 else -x),
    "cond with and": (
        "(cond [(and (> k 1) (< k 4)) (+ x 1)] [(or (= k 0) (> n 9)) (* x x)] [else x])",
        lambda x, k: x + 1 if 1 < k < 4 else x * x if k == 0 else x,
    ),
    "a free size": ("(if (> n 2) (slice x [0 2]) x)", lambda x, k: x[:2]),
    "other shapes": ("(if (> k 2) (concat [x x]) x)", lambda x, k: np.tile(x, 1 + (k > 2))),
    "numbers": ("(* x (if (> k 2) 0.5 3))", lambda x, k: x * (0.5 if k > 2 else 3)),
    "a size": ("(ones (if (> k 2) 1 n))", lambda x, k: np.ones(1 if k > 2 else len(x))),
    "a record": (
        "(let ([r (if (> k 2) (record :a x :b 1.0) (record :b 2.0 :a (- x)))]) (* r.a r.b))",
        lambda x, k: x if k > 2 else -2 * x,
    ),
    "when and set!": ("(when (> k 2) (set! x (* x 3))) x", lambda x, k: x * (3 if k > 2 else 1)),
    "while": ("(while (> (norm x) 1) (set! x (/ x 2))) x", lambda x, k: halved(x)),
    "named let": (
        "(let loop ([i 0] [y x]) (if (< i k) (loop (+ i 1) (+ (* y 0.5) i)) y))",
        lambda x, k: x * 0.5**k + sum(i * 0.5 ** (k - 1 - i) for i in range(k)),
    ),
    "do over a size": (
        "(do ([i 0 (+ i 1)] [total 0.0 (+ total (gather x i))]) ((= i n) total))",
        lambda x, k: x.sum(),
    ),
    "a state that grows": (
        "(let loop ([y x]) (if (< (shape y 0) (* 2 k)) (loop (concat [y x])) y))",
        lambda x, k: np.tile(x, max(1, -(-2 * k // len(x)))),
    ),
    "two ways on": (
        """(let loop ([m (+ k 3)] [steps 0])
             (cond [(= m 1) steps]
                   [(= (modulo m 2) 0) (loop (quotient m 2) (+ steps 1))]
                   [else (loop (+ (* 3 m) 1) (+ steps 1))]))""",
        lambda x, k: collatz_steps(k + 3),
    ),
    "two ways out": (
        "(let loop ([i 0]) (cond [(= i n) -1] [(> (gather x i) 3) i] [else (loop (+ i 1))]))",
        lambda x, k: first_above(x, 3),
    ),
    "a write before a late exit": (
        """(let loop ([i 0])
             (if (< i k)
                 (begin (set! x (* x 2)) (if (> (reduce-max x) 20) (- x) (loop (+ i 1))))
                 x))""",
        late_exit,
    ),
    "nested": (
        """(let outer ([i 0] [y x])
             (if (< i k)
                 (let inner ([y (+ y 3)]) (if (> (norm y) 1) (inner (/ y 2)) (outer (+ i 1) y)))
                 y))""",
        lambda x, k: [x := halved(x + 3) for _ in range(k)][-1] if k else x,
    ),
    "in a fixed loop": (
        "(do ([i 2 (- i 1)]) ((= i 0) x) (while (> (norm x) i) (set! x (/ x 2))))",
        lambda x, k: halved(x),
    ),
    "max-steps": (
        "(let loop ([y x]) :max-steps 50 (if (> (norm y) 1) (loop (/ y 2)) y))",
        lambda x, k: halved(x),
    ),
    "scan": (
        "(cadr (scan (lambda (total row) [(+ total row) total]) [(sum x)] [x] :reverse #t))",
        lambda x, k: x.sum() + np.cumsum(x[::-1])[::-1] - x,
    ),
    "an empty scan": (
        "(car (scan (lambda (i) [(* x i)]) [] [(arange (tensor->integer k))]))",
        lambda x, k: np.outer(np.arange(k), x),
    ),
    "a list": (
        """(let loop ([i 0] [rows [x]])
             (if (< i k) (loop (+ i 1) (list-insert rows (* x i) 0)) (list-stack rows)))""",
        lambda x, k: np.outer([*range(k)[::-1], 1], x),
    ),
    "a guard that no tensor decides": (
        '(+ (guard (e [#t x]) (error "no")) (guard (e [#t x]) (* x 2)))',
        lambda x, k: 3 * x,
    ),
    "an optional": (
        "(let ([y (and (> k 2) (* x 2))]) (if y (present y) x))",
        lambda x, k: x * (2 if k > 2 else 1),
    ),
}


def model_of(body, folder):
    return load(handwritten(folder, f"(require eshkol/containers) (define {SIGNATURE} {body})"))
