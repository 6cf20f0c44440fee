"""The tensor procedures that are written in Python."""

from typing import Any

from eshkol_lang import ops
from eshkol_lang.evaluator.procedures import OpProcedure
from eshkol_lang.library.arithmetic import GENERIC_OPS
from eshkol_lang.library.tensor import access, classic, making, shared, xla
from eshkol_lang.tensors import dtypes
from eshkol_lang.tensors.op import Op

_OPS = [op for op in vars(ops).values() if isinstance(op, Op) and op not in GENERIC_OPS]
# Scheme has these names too, so `xla.esk` chooses between the two meanings.
_PRIVATE = {ops.sort: "%sort", ops.flip: "%flip"}

BASE_VALUES: dict[str, Any] = {
    **making.constructors(dtypes.F64, has_rank_zero=False),
    **shared.reductions(has_rank_zero=False),
    **shared.library,
    **access.library,
    **classic.library,
}
"""What every file starts with."""

XLA_VALUES: dict[str, Any] = {
    **{_PRIVATE.get(op, op.name): OpProcedure(op) for op in _OPS},
    **making.constructors(dtypes.F32, has_rank_zero=True),
    **shared.reductions(has_rank_zero=True),
    **shared.library,
    **xla.library,
}
"""What `eshkol/xla` adds or shadows."""
