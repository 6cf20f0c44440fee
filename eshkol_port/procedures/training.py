"""The module `eshkol/training`: `train` and `lora`, for a loaded model."""

from __future__ import annotations

from functools import partial
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Keyword
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import Procedure
from eshkol_lang.evaluator.procedures import Library, Primitive
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library.standard import BuiltinModule
from eshkol_port.model.model import Model
from eshkol_port.procedures.crossing import plain, print_note
from eshkol_port.procedures.models import as_procedure, assign_weights, loaded_model

library = Library()


def _loaded(name: str, model: Any) -> Model:
    places.before_effect(name)
    return loaded_model(name, model)


@library.define("lora")
def _lora(model: Any, *, rank: int = 8, alpha: Any = None, target_modules: Any = None) -> Procedure:
    """`model` with low-rank adapters, on the weights that the globs `target-modules` match."""
    from eshkol_port.training.adapting import lora

    targets = () if target_modules is None else plain(target_modules)
    return as_procedure(
        lora(_loaded("lora", model), rank=rank, alpha=plain(alpha), target_modules=targets)
    )


def _train(model: Any, data: Any, *options: Any) -> Procedure:
    """Train `model` in place on a file or a record of tensors, and give it.

    The options are the keywords of Python's `train`, such as `:epochs 3 :learning-rate 1e-4`.
    """
    from eshkol_port.training.loop import train

    names, values = options[::2], options[1::2]
    if len(names) != len(values) or not all(isinstance(each, Keyword) for each in names):
        raise EshkolError("arity", "train takes a model, data, and then keywords with their values")
    given = {k.name.replace("-", "_"): plain(x) for k, x in zip(names, values, strict=True)}
    given["on_note"] = print_note
    if isinstance(progress := given.get("progress"), Procedure):
        given["progress"] = partial(machine.call, progress)
    assign_weights(model, train(_loaded("train", model), plain(data), **given).model)
    return model


library["train"] = Restricted("files", Primitive("train", _train))
module = BuiltinModule(values=library)
