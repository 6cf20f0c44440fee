"""The module `eshkol/models`: a model as a procedure of its inputs, and its weights."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from eshkol_lang import places
from eshkol_lang.data import Record, Tensor
from eshkol_lang.errors import EshkolError
from eshkol_lang.evaluator import machine
from eshkol_lang.evaluator.machine import PARENT, Frame, Procedure, Step
from eshkol_lang.evaluator.procedures import Library, Primitive, Transformed, wrong_count
from eshkol_lang.evaluator.scope import Restricted
from eshkol_lang.library import elements
from eshkol_lang.library.standard import BuiltinModule
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes
from eshkol_lang.transforms import trees
from eshkol_lang.transforms.points import fitted, is_numeric, misfit
from eshkol_lang.transforms.staging import jit
from eshkol_port.model import paths
from eshkol_port.model.model import Model, load

library = Library()


def as_procedure(model: Model, params: Any = None) -> Procedure:
    """The model's source keeps its own authority, whoever calls it."""
    weights = paths.as_record(model._weights) if params is None else params
    return Transformed(_call, jit(model._program.forward), model, weights, same_parameters=False)


def _call(k: Frame, forward: Procedure, inputs: Sequence[Any], model: Model, weights: Any) -> Step:
    count = len(model.input_names)
    if len(inputs) != count:
        raise wrong_count(f"the model of {', '.join(model.input_names)}", count, count, len(inputs))

    def unwrap(result: Any, frame: Frame) -> Step:
        is_single = isinstance(result, Record) and len(result.fields) == 1
        return machine.give(
            next(iter(result.fields.values())) if is_single else result, frame[PARENT]
        )

    if adapters := model._program.adapters:
        weights = paths.as_record(adapters.merged(_arrays(model, weights)))
    return forward.enter([weights, *inputs], machine.push(k, unwrap))


def model_of(procedure: Any) -> Model | None:
    """Return the model that `procedure` is, with the weights that it has now."""
    if not (isinstance(procedure, Transformed) and procedure.act is _call):
        return None
    model, weights = procedure.settings
    arrays = _arrays(model, weights)
    return model.with_params({path: arrays[path] for path in model._trained()})


def loaded_model(name: str, procedure: Any) -> Model:
    """Return the model that the procedure `name` was given, or refuse it."""
    if (model := model_of(procedure)) is None:
        message = f"{name} needs a model that was loaded, got {mention(procedure)}"
        raise EshkolError("wrong-type", message, hint="get one from load-model or import-onnx")
    return model


def assign_weights(procedure: Any, model: Model) -> None:
    """Make the loaded model `procedure` be `model`, which differs only in its numbers."""
    weights = procedure.settings[1]
    for path, tensor in zip(_paths(model), trees.walk(weights), strict=True):
        elements.assign("train", tensor, model._weights[path])
    procedure.settings[0]._provenance = model._provenance


def _arrays(model: Model, weights: Any) -> dict[str, Any]:
    return dict(zip(_paths(model), (leaf.array for leaf in trees.walk(weights)), strict=True))


def _paths(model: Model) -> list[str]:
    """Return the weights' paths in the order of the leaves of `p`."""
    return [leaf.array for leaf in trees.walk(paths.as_record({p: p for p in model._weights}))]


def _trainable(model: Any) -> tuple[Any, list[bool]]:
    """Return a model's tree, and which of its tensors and numbers train."""
    if isinstance(model, Transformed) and model.act is _call:
        ported, weights = model.settings
        return weights, [ported._roles[path] == "trained" for path in _paths(ported)]
    leaves = trees.leaves(model, is_numeric)
    if not leaves:
        raise EshkolError("wrong-type", f"{mention(model)} is no model, and holds no tensors")
    return model, [isinstance(x, Tensor) and dtypes.is_float(x.array.dtype) for x in leaves]


@library.define("get-params")
def _get_params(model: Any) -> Any:
    """The weights that train, of a loaded model or of a record, with `#f` for the rest."""
    tree, trains = _trainable(model)
    pairs = zip(trees.leaves(tree, is_numeric), trains, strict=True)
    return trees.refill(tree, is_numeric, (train and Tensor(leaf.array) for leaf, train in pairs))


@library.define("set-params")
def _set_params(model: Any, params: Any) -> Any:
    """`model` with other values for its `get-params`."""
    tree, trains = _trainable(model)
    given = trees.matched(
        tree, is_numeric, params, lambda a, b: misfit("set-params", mention(a), b)
    )
    leaves = (
        Tensor(fitted("set-params", new, old.array)) if train and new is not False else old
        for old, new, train in zip(trees.leaves(tree, is_numeric), given, trains, strict=True)
    )
    changed = trees.refill(tree, is_numeric, leaves)
    return changed if tree is model else as_procedure(model.settings[0], changed)


def _load_model(folder: str) -> Procedure:
    """The model in `folder`, as a procedure of its inputs."""
    places.before_effect("load-model")
    return as_procedure(load(folder))


def _save_model(model: Procedure, folder: str, *, force: bool = False) -> None:
    """Write a loaded model, with the weights that it has now, as a model folder."""
    places.before_effect("save-model")
    if (ported := model_of(model)) is None:
        hint = "a procedure written by hand can be written with export-onnx"
        raise EshkolError("wrong-type", "save-model needs a model that was loaded", hint=hint)
    ported.save(folder, force=force)


library["load-model"] = Restricted("files", Primitive("load-model", _load_model))
library["save-model"] = Restricted("files", Primitive("save-model", _save_model))
module = BuiltinModule(values=library)
