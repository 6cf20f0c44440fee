"""qLLM, a transformer in C: the model in Eshkol, its tensors, and the bridge to C libraries."""

from operator import methodcaller
from typing import TYPE_CHECKING

from eshkol_port._lazy import lazy_attributes
from eshkol_port.plugin import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_qllm.fresh import new_model
    from eshkol_qllm.live import TensorLibrary
    from eshkol_qllm.sampling import sample

__all__ = ["TensorLibrary", "new_model", "sample"]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_qllm.fresh": ["new_model"],
        "eshkol_qllm.live": ["TensorLibrary"],
        "eshkol_qllm.sampling": ["sample"],
    },
)

_LIBRARY_STARTS = b"\x7fELF", b"\xcf\xfa\xed\xfe", b"MZ\x90\x00"


@hookimpl
def register(registry: Registry) -> None:
    registry.module("eshkol/qllm", "eshkol_qllm.language:module")
    registry.module("qllm/model", "eshkol_qllm.language:model")
    registry.module("eshkol/c", "eshkol_qllm.calls:module", prelude=["xla/register-custom-call"])
    registry.reference(
        "c",
        "eshkol_qllm.reference:CLibrary",
        recognises=methodcaller("startswith", _LIBRARY_STARTS),
    )
    registry.command("header", "eshkol_qllm.commands:header")
    registry.command("sample", "eshkol_qllm.commands:sample")
