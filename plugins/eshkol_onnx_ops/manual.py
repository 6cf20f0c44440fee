"""The table of operators in `docs/onnx.md`, which this writes: pass it that file's path.

The rows are the readers. Tests hold the last two columns to the onnx library's node tests.
"""

from __future__ import annotations

import re
import sys
from pathlib import Path

import onnx

from eshkol_onnx_ops import schemas
from eshkol_onnx_ops.table import READERS

_TABLE = re.compile(r"\| Operator \| Import \| Gradient \| Export \|\n(\|.*\n)*")

_WITHOUT_A_READER = {"Constant", "ai.onnx.preview.training.Gradient"}
_QUANTIZED = re.compile(r"(com.microsoft.)?(Q[A-Z]|.*Integer|DynamicQuantizeMatMul|Quantize).*")
_DISCRETE = """
    And ArgMax ArgMin Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor
    BlackmanWindow Ceil Constant ConstantOfShape DequantizePacked Equal EyeLike Floor Greater
    GreaterOrEqual HammingWindow HannWindow Hardmax ImageDecoder IsInf IsNaN Less LessOrEqual
    MelWeightMatrix Multinomial NonMaxSuppression NonZero Not OptionalHasElement Or Pack
    RandomNormal RandomNormalLike RandomUniform RandomUniformLike RegexFullMatch Round SequenceEmpty
    SequenceLength Shape Sign Size StringConcat StringNormalizer StringSplit TfIdfVectorizer Unpack
    Xor ai.onnx.ml.Binarizer ai.onnx.ml.CategoryMapper ai.onnx.ml.LabelEncoder
    ai.onnx.ml.OneHotEncoder ai.onnx.ml.TreeEnsemble ai.onnx.ml.TreeEnsembleClassifier
    ai.onnx.ml.TreeEnsembleRegressor com.microsoft.NhwcMaxPool com.microsoft.Tokenizer
"""
_LATER_EXPORTS = {
    18: "BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CenterCropPad Col2Im",
    19: "DeformConv",
    20: "AffineGrid ImageDecoder RegexFullMatch StringConcat StringSplit",
    21: "com.microsoft.GatherBlockQuantized com.microsoft.MatMulNBits",
    26: "BitCast CumProd",
    27: "LinearAttention com.microsoft.LinearAttention",
    29: "DequantizePacked Pack Unpack",
}


def operators() -> list[str]:
    """Return all that can be imported, by full name, with the default domain first."""
    standard = (schemas.full_name(each.domain, each.name) for each in onnx.defs.get_all_schemas())
    defined = (name for name in standard if schemas.has_function(schemas.schema_of(name, 2**30)))
    return sorted({*READERS, *_WITHOUT_A_READER, *defined}, key=lambda name: name.rpartition("."))


def gradient(operator: str) -> str:
    if _QUANTIZED.fullmatch(operator):
        return "if dequantised"
    return "none" if operator in _DISCRETE.split() else "yes"


def first_export(operator: str) -> int:
    return next((n for n, names in _LATER_EXPORTS.items() if operator in names.split()), 17)


def _first_import(operator: str) -> str:
    opsets = [n for n in range(1, schemas.NEWEST_OPSET + 1) if schemas.schema_of(operator, n)]
    is_default = "." not in operator
    return f"from {max(opsets[0], 7 * is_default)}" if opsets and is_default else "yes"


def with_table(page: str) -> str:
    rows = (
        f"| {name} | {_first_import(name)} | {gradient(name)} | from {first_export(name)} |\n"
        for name in operators()
    )
    head = "| Operator | Import | Gradient | Export |\n| --- | --- | --- | --- |\n"
    return _TABLE.sub(head + "".join(rows), page)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_table(path.read_text("utf-8")), "utf-8")
