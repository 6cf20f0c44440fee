"""Port models to Eshkol source; run, verify and train them on XLA; export them again."""

from typing import TYPE_CHECKING

from eshkol_lang.errors import EshkolError
from eshkol_port._lazy import lazy_attributes

if TYPE_CHECKING:
    from eshkol_port.flax_module import as_flax
    from eshkol_port.insight.differences import diff
    from eshkol_port.insight.drawing.run import graph
    from eshkol_port.insight.gradients import debug_gradients
    from eshkol_port.insight.profiling.run import profile
    from eshkol_port.limiting import limits
    from eshkol_port.model.importing import import_model
    from eshkol_port.model.model import Model, load
    from eshkol_port.quantizing.run import quantize
    from eshkol_port.training.adapting import lora
    from eshkol_port.training.loop import Training, train
    from eshkol_port.tuning import tune
    from eshkol_port.verification.report import Report
    from eshkol_port.verification.run import verify

__all__ = [
    "EshkolError",
    "Model",
    "Report",
    "Training",
    "as_flax",
    "debug_gradients",
    "diff",
    "graph",
    "import_model",
    "limits",
    "load",
    "lora",
    "profile",
    "quantize",
    "train",
    "tune",
    "verify",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_port.flax_module": ["as_flax"],
        "eshkol_port.insight.differences": ["diff"],
        "eshkol_port.insight.drawing.run": ["graph"],
        "eshkol_port.insight.gradients": ["debug_gradients"],
        "eshkol_port.insight.profiling.run": ["profile"],
        "eshkol_port.limiting": ["limits"],
        "eshkol_port.model.importing": ["import_model"],
        "eshkol_port.model.model": ["Model", "load"],
        "eshkol_port.quantizing.run": ["quantize"],
        "eshkol_port.training.adapting": ["lora"],
        "eshkol_port.training.loop": ["Training", "train"],
        "eshkol_port.tuning": ["tune"],
        "eshkol_port.verification.report": ["Report"],
        "eshkol_port.verification.run": ["verify"],
    },
)
