"""A Flax module or a JAX function, as a pure function of named weights and inputs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from eshkol_references.calling import blaming, call

Arrays = Mapping[str, Any]

_COLLECTIONS = {"params": "trained", "batch_stats": "statistic"}


@dataclass(frozen=True)
class JaxModel:
    """`apply` takes `params` and the inputs. `like` has the signature that the inputs go by,
    after `skipped` other parameters.

    `role_of` tells a leaf's role from its name. In Linen, that name starts with a collection's.
    `written` names the state that calls have assigned to so far, which no later call sees.
    """

    title: str
    name: str
    like: Callable[..., Any]
    apply: Callable[[Any, Arrays], Any]
    params: Any = None
    skipped: int = 0
    role_of: Callable[[str], str] = lambda _: "trained"
    has_collections: bool = False
    written: Collection[str] = ()

    @property
    def leaves(self) -> dict[str, Any]:
        return _by_name(self.params)

    def run(self, changed: Arrays, inputs: Arrays) -> Any:
        """Return the result, with other values for some leaves."""
        leaves = {**self.leaves, **changed}.values()
        return self.apply(jax.tree.unflatten(jax.tree.structure(self.params), leaves), inputs)


def open_model(thing: Any, code: str = "reference") -> JaxModel:
    """A module of NNX is copied, and the copy put in evaluation mode. `code` is any error's."""
    nnx, linen = sys.modules.get("flax.nnx"), sys.modules.get("flax.linen")
    if nnx and isinstance(thing, nnx.Module):
        return _of_nnx(thing, nnx)
    function, params = thing if isinstance(thing, tuple) else (thing, None)
    if linen and isinstance(function, linen.Module):
        if params is None:
            with blaming("a Linen module that is not bound to its variables", code):
                function, params = function.unbind()
        return _of_linen(function, params)
    title = getattr(function, "__name__", type(function).__name__)
    skipped = int(isinstance(thing, tuple))

    def apply(params: Any, inputs: Arrays) -> Any:
        return call(function, function, inputs, *[params] * skipped)

    return JaxModel(title, f"the function {title}", function, apply, params, skipped)


def _of_nnx(module: Any, nnx: Any) -> JaxModel:
    (copy := nnx.clone(module)).eval()
    layout, state = nnx.split(copy)
    kinds = {"trained": nnx.Param, "statistic": nnx.BatchStat}
    roles = {name: role for role in kinds for name in _by_name(nnx.state(copy, kinds[role]))}
    written: set[str] = set()

    def kept_by(merged: Any) -> dict[str, Any]:
        return _by_name(nnx.state(merged, nnx.Not(nnx.Any(nnx.Param, nnx.RngState))))

    def apply(state: Any, inputs: Arrays) -> Any:
        before = kept_by(merged := nnx.merge(layout, state, copy=True))
        result, after = call(merged, module, inputs), kept_by(merged)
        written.update(name for name, x in before.items() if after.get(name) is not x)
        return result

    return JaxModel(
        title := type(module).__name__,
        f"the Flax module {title}",
        module,
        apply,
        state,
        role_of=lambda name: roles.get(name, "constant"),
        written=written,
    )


def _of_linen(module: Any, variables: Any) -> JaxModel:
    return JaxModel(
        title := type(module).__name__,
        f"the Flax module {title}",
        module.__call__,
        lambda variables, inputs: call(module.apply, module.__call__, inputs, variables),
        variables,
        role_of=lambda name: _COLLECTIONS.get(name.partition(".")[0], "constant"),
        has_collections=True,
    )


def _by_name(tree: Any) -> dict[str, Any]:
    """The attribute in which Flax boxes an array is no part of its name."""
    box = jax.tree_util.GetAttrKey("value")
    return {
        jax.tree_util.keystr(at[:-1] if at[-1:] == (box,) else at, simple=True, separator="."): x
        for at, x in jax.tree.leaves_with_path(tree)
    }
