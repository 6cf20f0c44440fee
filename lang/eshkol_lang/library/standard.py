"""The modules that come with the language.

`esk/base.esk` is always loaded. A file in `esk/prelude` is loaded when one of its names is first
used. Any other file in `esk` is the module that its path names.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib import resources
from importlib.resources.abc import Traversable
from types import ModuleType
from typing import Any

from eshkol_lang.effects import forms as effect_forms
from eshkol_lang.effects.definitions import Effect
from eshkol_lang.effects.tensor_ops import TENSOR_OP
from eshkol_lang.errors import Source
from eshkol_lang.evaluator import macros, modules, special, types
from eshkol_lang.evaluator.procedures import OpProcedure, Primitive
from eshkol_lang.evaluator.scope import Binding, Cell, Module
from eshkol_lang.library import (
    arithmetic,
    collectives,
    devices,
    draws,
    kinds,
    meshes,
    random,
    records,
    scheme,
    sequences,
    tensor,
    weights,
)
from eshkol_lang.ops import (
    attention,
    bits,
    containers,
    quantization,
    recurrent,
    signal,
    text,
    vision,
)
from eshkol_lang.syntax.reader import decode
from eshkol_lang.tensors.op import Op
from eshkol_lang.transforms import (
    batching,
    calculus,
    checkpointing,
    differentiation,
    fixpoints,
    jacobians,
    loss_scaling,
    precision,
    products,
    pullbacks,
    rules,
    scanning,
    staging,
)

_DEFINITION = re.compile(r"^\(define(?:-syntax|-macro)? \(?([^\s()%][^\s()]*)", re.MULTILINE)


class BuiltinModule:
    """An Eshkol module of ops, procedures, other values by name, and a file that sees them all.

    It exports what the file provides, or else every name that does not start with `%`. It also
    passes on the exports of the modules that it `includes`.
    """

    def __init__(
        self,
        *,
        ops: Iterable[Op] = (),
        procedures: Iterable[Primitive] = (),
        values: Mapping[str, Any] | None = None,
        file: Traversable | None = None,
        includes: Sequence[str] = (),
    ) -> None:
        self.values = {x.name: x for x in (*map(OpProcedure, ops), *procedures)} | dict(
            values or {}
        )
        self.file = file
        self.includes = includes
        self.module: Module | None = None
        self.exports: dict[str, Binding] | None = None

    def source(self) -> Source:
        if self.file is None:
            return Source("<built in>", "", library=True)
        return Source(self.file.name, decode(self.file.name, self.file.read_bytes()).text, True)

    def install(self, module: Module) -> None:
        for name, value in self.values.items():
            module.own[name] = value if isinstance(value, Binding) else Cell(name, module, value)


def _files(folder: Traversable, prefix: str = "") -> Iterator[tuple[str, Traversable]]:
    for entry in sorted(folder.iterdir(), key=lambda entry: entry.name):
        if entry.is_dir():
            yield from _files(entry, f"{prefix}{entry.name}/")
        elif entry.name.endswith(".esk"):
            yield prefix + entry.name.removesuffix(".esk"), entry


_FILES = dict(_files(resources.files("eshkol_lang") / "esk"))

BASE = BuiltinModule(
    values={
        **special.FORMS,
        **macros.FORMS,
        **modules.FORMS,
        **arithmetic.library,
        **types.FORMS,
        **effect_forms.FORMS,
        **differentiation.library,
        **products.library,
        **jacobians.library,
        **calculus.library,
        **kinds.library,
        **records.library,
        **sequences.library,
        **scheme.VALUES,
        **tensor.BASE_VALUES,
    },
    file=_FILES.pop("base"),
)

_AUTODIFF = {
    **differentiation.shaped_library,
    **jacobians.shaped_library,
    **batching.library,
    **checkpointing.FORMS,
    **rules.library,
    "stop-gradient": calculus.library["stop-gradient"],
}

_OP_EFFECTS = {
    "Ops": Effect("Ops", [TENSOR_OP]),
    "tensor-op": TENSOR_OP,
    **checkpointing.EFFECT,
    **pullbacks.library,
}

_FAMILIES = {
    "eshkol/attention": attention,
    "eshkol/bits": bits,
    "eshkol/containers": containers,
    "eshkol/quantization": quantization,
    "eshkol/recurrent": recurrent,
    "eshkol/signal": signal,
    "eshkol/text": text,
    "eshkol/vision": vision,
}


def ops_of(module: str, home: ModuleType) -> list[Op]:
    """Return the ops in a Python module that belong to the Eshkol `module`."""
    return [each for each in vars(home).values() if isinstance(each, Op) and each.module == module]


MODULES = {
    **{name: BuiltinModule() for name in scheme.PRELOADED_MODULES},
    **{name: BuiltinModule(file=file) for name, file in _FILES.items()},
    **{name: BuiltinModule(ops=ops_of(name, home)) for name, home in _FAMILIES.items()},
    "random/random": BuiltinModule(includes=["random"]),
    "eshkol/autodiff": BuiltinModule(values=_AUTODIFF),
    "eshkol/sampling": BuiltinModule(
        values={**draws.effect, "%float-tensor?": pullbacks.library["%float-tensor?"]},
        file=_FILES["eshkol/sampling"],
    ),
    "eshkol/reverse-mode": BuiltinModule(
        values={**_OP_EFFECTS, **draws.effect}, file=_FILES["eshkol/reverse-mode"]
    ),
    "eshkol/effects": BuiltinModule(
        values=_OP_EFFECTS,
        file=_FILES["eshkol/effects"],
        includes=["eshkol/sampling", "eshkol/reverse-mode", "eshkol/devices"],
    ),
    # `eshkol/xla` includes this one, which therefore cannot require it.
    "eshkol/devices": BuiltinModule(
        values={
            **tensor.XLA_VALUES,
            **devices.library,
            **meshes.library,
            **collectives.library,
            "tensor-op": TENSOR_OP,
        },
        file=_FILES["eshkol/devices"],
    ),
    "eshkol/xla": BuiltinModule(
        values={
            **tensor.XLA_VALUES,
            **_AUTODIFF,
            **random.library,
            **draws.library,
            **fixpoints.library,
            **loss_scaling.FORMS,
            **precision.FORMS,
            **scanning.library,
            **staging.library,
            **weights.FORMS,
        },
        file=_FILES.get("eshkol/xla"),
        includes=["eshkol/devices"],
    ),
}

PRELUDE = {
    defined: name
    for name, file in _FILES.items()
    if name.startswith("prelude/")
    for defined in _DEFINITION.findall(file.read_text("utf-8"))
}
"""The module of each name that is loaded on first use."""
