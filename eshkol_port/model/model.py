"""`Model`: source with its weights, ready to call."""

from __future__ import annotations

import copy
import itertools
import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from eshkol_lang import limits
from eshkol_lang.errors import EshkolError, listing
from eshkol_lang.graph.graph import Graph
from eshkol_lang.library import random
from eshkol_lang.tensors import dtypes, failures
from eshkol_lang.tensors.sizes import show_shape
from eshkol_lang.tuning.copies import Copies
from eshkol_port import registry
from eshkol_port._arguments import as_path, require, whole_number
from eshkol_port.files import output
from eshkol_port.model import folder, paths
from eshkol_port.model.adapters import Adapters, parted
from eshkol_port.model.checking import equations_of
from eshkol_port.model.constraints import Constraints
from eshkol_port.model.declarations import settle_weights
from eshkol_port.model.export import Export, exported_folder, portable_exporter
from eshkol_port.model.inputs import as_key, as_numbers, prepare
from eshkol_port.model.port import SOURCE_FILE, Port
from eshkol_port.model.precision import need_for_64_bits
from eshkol_port.model.program import Program

StrPath = str | os.PathLike[str]


def load(path: StrPath, *, allow: Collection[str] = ()) -> Model:
    """Open a model folder. Its source gets only what `allow` lists: "files", "python", "c"."""
    allow = allow.replace(",", " ").split() if isinstance(allow, str) else allow
    path = as_path("the folder", path)
    return Model(folder.read_folder(path), path, allow)


def require_model(model: Any) -> None:
    hint = "get one from eshkol_port.load or eshkol_port.import_model"
    require(isinstance(model, Model), "the model", "a Model", model, hint)


def warn(notes: list[str]) -> None:
    if notes:
        warnings.warn("\n".join(notes), stacklevel=3)


def _as_numpy(output: Any) -> Any:
    """Strings come as Python objects, as they do from other runtimes."""
    if isinstance(output, jax.Array):
        return np.asarray(output)
    return jax.tree.map(
        lambda x: np.asarray(x, object if x.dtype == dtypes.STRING else None), output
    )


class Model:
    """Eshkol source with its weights. A model never changes; `with_params` gives another.

    Get one from `import_model` or `load`.
    """

    def __init__(self, port: Port, home: Path = Path(), allow: Collection[str] = ()) -> None:
        self._sources, self._provenance = port.sources, port.provenance
        self._seeds, self._home, self._allow = itertools.count(), home, allow
        self._copies: Copies = {}
        self._guessed_roles, self._notes = port.guessed_roles, port.notes
        with (
            jax.enable_x64(True),
            jax.ensure_compile_time_eval(),
            random.generating(),
            limits.counting_steps(),
        ):
            self._program = Program(port, home, registry.installed(), allow)
            declarations = self._program.declarations
            stored, changes = parted(port.weights, declarations)
            weights, self._plain_roles = settle_weights(stored, declarations)
            self._constraints = Constraints(declarations, weights)
            weights = self._constraints.projected(weights, [*weights.keys() - stored.keys()])
            self._program.adapters = adapters = Adapters(declarations, weights)
            weights |= adapters.settled(weights, changes)
            self._roles = adapters.roles(self._plain_roles)
            self._weights = {path: jax.device_put(array) for path, array in weights.items()}
        paths.as_pytree(self._weights)  # Refuses paths that cannot nest.

    def __copy__(self) -> Model:
        """Whoever copies a model goes on to change its weights."""
        model = object.__new__(type(self))
        model.__dict__ = self.__dict__ | {"_copies": {}}
        return model

    def __repr__(self) -> str:
        count = sum(array.size for array in self._trained().values())
        return f"<Model of {listing(self._program.inputs)} with {count:,} trainable numbers>"

    def _repr_html_(self) -> str:
        from eshkol_port.insight.notebook import as_html

        return as_html(self)

    @property
    def source(self) -> str:
        """The text of `model.esk`."""
        return self._sources[SOURCE_FILE]

    @property
    def notes(self) -> tuple[str, ...]:
        """What importing or quantising it had to say. A folder does not keep them."""
        return self._notes

    @property
    def input_names(self) -> list[str]:
        return [each.name for each in self._program.inputs]

    @property
    def params(self) -> Any:
        """The weights that train, as dicts and lists that follow their paths."""
        return paths.as_pytree(self._trained())

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the outputs by name. This compiles once for each set of shapes, in 64 bits.

        A model that draws random numbers gets the seeds 0, 1, 2 and so on, one for each call.
        """
        with jax.enable_x64(True):
            arrays, key = self._program.gate(inputs), random.key_of(next(self._seeds))
            outputs = self._program.staged(self._weights, arrays, key, copies=self._copies)
        return {name: _as_numpy(output) for name, output in outputs.items()}

    def apply(
        self, params: Any, inputs: Mapping[str, Any], *, key: jax.Array | None = None
    ) -> dict[str, Any]:
        """Return the outputs for `params`, as a pure function for `jax.jit`, `grad` and `vmap`.

        It follows the caller's x64 setting. Where calling the model would raise because of an
        input's values, such as an index out of range, its floats are NaN and its integers extreme.
        Any random draws come from `key`, which is a key of JAX, or else are always the same.
        """
        if dtypes.in_effect(dtypes.F64) != dtypes.F64 and self._need_for_64_bits:
            raise EshkolError(
                "precision",
                f"this model needs 64 bits, because {self._need_for_64_bits}",
                hint='call jax.config.update("jax_enable_x64", True) first',
            )
        weights = self._weights | self._checked(params)
        arrays = prepare(self._program.inputs, inputs)
        key = None if key is None else as_key(key)
        outputs, failure = self._program.staged.unchecked(weights, arrays, key)
        return dict(failures.poisoned(outputs, failure.code == 0) if failure else outputs)

    def with_params(self, params: Any) -> Model:
        """Return this model with other values, of the same shapes, for the weights that train."""
        model = copy.copy(self)
        with jax.enable_x64(True):
            given = self._checked(params).items()
            # JAX would share a NumPy array's memory, which the caller can go on to change.
            model._weights = self._weights | {
                path: jnp.asarray(array.copy(), self._weights[path].dtype) for path, array in given
            }
        return model

    def with_weights(self, checkpoint: StrPath) -> Model:
        """Return this model with the values in a safetensors file, an index of shards or a folder.

        A warning lists what was left over on either side.
        """
        from eshkol_port.checkpoints.transfer import with_weights

        model, notes = with_weights(self, checkpoint)
        warn(notes)
        return model

    def save(self, path: StrPath, *, force: bool = False) -> None:
        """Write a model folder. With `force`, replace the model that is there."""
        folder.write_folder(self._port(), as_path("the folder", path), force=force)

    def _port(self) -> Port:
        port = Port(self._sources, self._weights, self._provenance)
        if port.provenance.equations is not None:
            return port
        equations = equations_of(port) if self._program.has_named_sizes() else ()
        return replace(port, provenance=replace(port.provenance, equations=equations))

    def export(
        self,
        path: StrPath,
        *,
        opset: int | None = None,
        force: bool = False,
        portable: bool = False,
        like: StrPath | None = None,
    ) -> None:
        """Write the model in the format that the suffix of `path` names.

        With `portable`, write a folder of source and weights for the public Eshkol compiler. With
        `like`, write the tensors of that checkpoint, as it names, orients and types them. A warning
        then lists what was left over on either side.
        """
        path = as_path("the output", path)
        if like is None:
            self._export(path, opset, force, portable)
        else:
            warn(self._export_like(path, like, opset, force, portable))

    def _export_like(
        self, path: Path, like: StrPath, opset: int | None, force: bool, portable: bool
    ) -> list[str]:
        """Return the notes."""
        from eshkol_port.checkpoints.transfer import export_like

        if portable or opset is not None:
            other = "--portable" if portable else "--opset"
            raise EshkolError("usage", f"--like writes safetensors, and so cannot go with {other}")
        return export_like(self, path, like, force=force)

    def _export(self, path: Path, opset: int | None, force: bool, portable: bool = False) -> bool:
        """Return whether the source went along."""
        opset = None if opset is None else whole_number("the opset", opset)
        if portable:
            writer = portable_exporter(registry.installed())
            with exported_folder(writer, self._as_export(opset), path, force=force):
                return True
        exporter, record = registry.installed().exporter_for(path).load(), cache(self._record)
        with output.new_file(path, force=force) as draft, jax.enable_x64(True):
            exporter(replace(self._as_export(opset), record=record), draft)
        return record.cache_info().misses > 0

    def _as_export(self, opset: int | None = None) -> Export:
        merged = self._merged()
        return Export(merged._weights, self._provenance, merged._record, opset)

    def _merged(self) -> Model:
        """Return the model with the work of its adapters in its weights. It is not for saving."""
        if not self._program.adapters.are_among(self._weights):
            return self
        model = copy.copy(self)
        with jax.enable_x64(True):
            model._weights = self._program.adapters.merged(self._weights)
        model._roles = self._plain_roles
        return model

    def _trained(self) -> dict[str, jax.Array]:
        return {path: a for path, a in self._weights.items() if self._roles[path] == "trained"}

    def _checked(self, params: Any) -> dict[str, Any]:
        given, trained = paths.flatten(params), self._trained()
        if missing := trained.keys() - given.keys():
            raise EshkolError("weights", f"the params lack {listing(sorted(missing))}")
        if extra := given.keys() - trained.keys():
            raise EshkolError("weights", f"the model trains no {listing(sorted(extra))}")
        arrays = {path: as_numbers(path, value) for path, value in given.items()}
        for path, array in arrays.items():
            if array.shape != trained[path].shape:
                shapes = show_shape(trained[path].shape), show_shape(array.shape)
                raise EshkolError("weights", f"{path} must have shape {shapes[0]}, got {shapes[1]}")
        return arrays

    def _record(self) -> Graph:
        merged = self._merged()
        with jax.enable_x64(True):
            return self._program.record(merged._weights, merged._roles)

    @cached_property
    def _graph(self) -> Graph | None:
        """The model's ops, for analyses that can do without. Its weights may be older ones."""
        try:
            return self._record()
        except limits.Exceeded:
            raise
        except EshkolError:
            return None

    @cached_property
    def _need_for_64_bits(self) -> str | None:
        if self._graph is not None:
            return need_for_64_bits(self._graph)
        declared = [each.pattern.dtype for each in self._program.inputs if each.pattern]
        stored = [array.dtype for array in self._weights.values()]
        return "it computes in float64" if dtypes.F64 in filter(None, declared + stored) else None
