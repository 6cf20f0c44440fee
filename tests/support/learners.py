"""Small models to train, and a tokenizer for them."""

import tokenizers

from eshkol_port import load
from support.models import handwritten, normal

WORDS = ["[PAD]", "[UNK]", "good", "bad", "film", "plot", "very", "not", ",", "café"]
TOKENS = """[input_ids : (Tensor i64 [n length])] [attention_mask : (Tensor i64 [n length])]"""
POOLED = """(let ([shares (unsqueeze (cast attention_mask f32) 2)])
              (/ (sum (* (gather p.table input_ids) shares) 1) (sum shares 1)))"""


def affine(folder, outputs=2, result="(linear x p.dense)"):
    body = f"(define (forward p [x : (Tensor f32 [n 3])]) {result})"
    weights = {"dense__weight": normal(3, outputs), "dense__bias": normal(outputs)}
    return load(handwritten(folder, body, **weights))


def network(folder, width=16):
    """Two layers, with dropout between them."""
    body = """(require eshkol/nn)
              (define (forward p [x : (Tensor f32 [n 3])])
                (linear (dropout (tanh (linear x p.layers.0)) 0.1 :training (training?))
                        p.layers.1))"""
    shapes = {"0__weight": (3, width), "0__bias": (width,), "1__weight": (width, 2)}
    weights = {f"layers__{name}": 0.3 * normal(*shape) for name, shape in shapes.items()}
    return load(handwritten(folder, body, **weights))


def bag_of_words(folder, width=2):
    body = f"(define (forward p {TOKENS}) {POOLED})"
    return load(handwritten(folder, body, table=normal(len(WORDS), width)))


def bigrams(folder):
    body = f"(define (forward p {TOKENS}) (gather p.table input_ids))"
    return load(handwritten(folder, body, table=normal(len(WORDS), len(WORDS))))


def tokenizer(folder):
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    made = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    made.enable_padding(length=128)  # As many saved ones have.
    made.save(str(folder / "tokenizer.json"))
    return folder / "tokenizer.json"
