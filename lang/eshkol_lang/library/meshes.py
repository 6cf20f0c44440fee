"""Tensors that lie on several devices. JAX moves them, and XLA partitions the ops on them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from eshkol_lang import places
from eshkol_lang.data import List, MutableString, Record, Tensor, make_list
from eshkol_lang.effects.tensor_ops import BoundOp
from eshkol_lang.errors import EshkolError, counted, listing
from eshkol_lang.evaluator.procedures import Library
from eshkol_lang.library import devices
from eshkol_lang.syntax.writer import mention
from eshkol_lang.tensors import dtypes, sizes
from eshkol_lang.tensors.abstract import type_of
from eshkol_lang.tensors.op import current_handler, execute, is_about_devices
from eshkol_lang.transforms import trees

library = Library()

SHARDED = "Sharded"
_AXIS = "shards"


@library.define("%sharded?")
def is_sharded(value: Any) -> bool:
    return isinstance(value, Record) and value.is_typed and value.name == SHARDED


def each_array(change: Callable[[Any], Any], tree: Any) -> Any:
    return trees.tree_map(lambda x: Tensor(change(x.array)) if isinstance(x, Tensor) else x, tree)


def _names_in(caller: str, given: Any) -> list[str]:
    """Return the full names of a list of devices that can work together."""
    items = list(given) if isinstance(given, List) else []
    if not items or not all(isinstance(each, str | MutableString) for each in items):
        message = f"{caller} needs a list of the names of devices, got {mention(given)}"
        raise EshkolError("wrong-type", message, hint="(available-devices) gives one")
    names = [devices.full_name(each if isinstance(each, str) else each.text) for each in items]
    if len(set(names)) < len(names) or len({name.partition(":")[0] for name in names}) > 1:
        message = f"{caller} needs different devices of one kind, got {listing(names)}"
        raise EshkolError("device", message)
    return names


@library.define("%chosen-devices")
def _chosen(caller: str, given: Any, count: Any) -> Any:
    """Return the devices that are `given`, or else the first `count`, or else all."""
    if count is not False and (type(count) is not int or count < 1):
        message = f"{caller} needs a positive whole :num-shards, got {mention(count)}"
        raise EshkolError("wrong-type", message)
    if given is not False:
        names = _names_in(caller, given)
    elif not places.is_checking():
        names = devices.default_names()[: count or None]
    elif count:
        names = [f"cpu:{number}" for number in range(count)]
    else:
        raise devices.beyond_check()
    if count and count != len(names):
        message = f"{caller} has {counted(count, 'shard')} for {counted(len(names), 'device')}"
        raise EshkolError("device", f"{message}: {listing(names)}")
    return make_list(names)


@library.define("%check-shardable")
def _check_shardable(tree: Any, axis: Any, count: int) -> None:
    if type(axis) is not int:
        raise EshkolError("wrong-type", f"shard needs a whole :axis, got {mention(axis)}")
    if any(map(is_sharded, trees.walk(tree, is_sharded))):
        message = "this is sharded already, or holds something that is"
        hint = "all-gather it first, or give it to pmap as an argument of its own"
        raise EshkolError("wrong-type", message, hint=hint)
    arrays = [each.array for each in trees.walk(tree) if isinstance(each, Tensor)]
    if not arrays:
        raise EshkolError("wrong-type", f"there is no tensor to shard in {mention(tree)}")
    for x in arrays:
        if not -x.ndim <= axis < x.ndim:
            raise EshkolError(
                "shape-mismatch", f"a tensor {type_of(x)} has no axis {axis} to shard"
            )
        if sizes.differ(x.shape[axis] % count, 0):
            message = f"axis {axis} of a tensor {type_of(x)} does not divide into {count} shards"
            hint = f"pad it, or cut it, to a multiple of {count}"
            raise EshkolError("shape-mismatch", message, hint=hint)


def _laid_out(tree: Any, names: Sequence[str], layout: PartitionSpec) -> Any:
    """An exported or checked program has no devices."""
    if current_handler() is not execute:
        return tree
    mesh = Mesh(np.array([*map(devices.named, names)]), _AXIS)
    sharding = NamedSharding(mesh, layout)

    def put(arrays: list[Any]) -> Any:
        # A constraint leaves the gradient on the mesh, but only a copy can come from elsewhere.
        held = devices.value_of(x := arrays[0])
        is_elsewhere = held is not None and held.committed and _order(held) != [*mesh.devices]
        if is_elsewhere:
            return jax.device_put(x, sharding)
        try:
            return jax.lax.with_sharding_constraint(x, sharding)
        except ValueError as error:  # A lane of `vmap` does not tell where it lies.
            if not is_about_devices(error):
                raise
            return jax.device_put(x, sharding)

    op = BoundOp("shard", put, 1)
    return each_array(lambda x: x if x.dtype == dtypes.STRING else op.on([x]), tree)


def _order(array: jax.Array) -> list[Any]:
    mesh = getattr(array.sharding, "mesh", None)
    return [*(array.devices() if mesh is None else mesh.devices.flat)]


@library.define("%spread")
def _spread(stacked: Any, names: List) -> Any:
    """Put each row of the tensors on its device."""
    return _laid_out(stacked, _names_in("shard", names), PartitionSpec(_AXIS))


def replicated(tree: Any, names: Any) -> Any:
    return _laid_out(tree, _names_in("to-device", names), PartitionSpec())


@library.define("to-device")
def _to_device(tree: Any, device: str | List) -> Any:
    """`tree` with its tensors on `device`. With a list of devices, each has a copy."""
    if isinstance(device, List):
        return replicated(tree, device)
    target = devices.named(device)
    if current_handler() is not execute or places.is_staging():
        return tree
    op = BoundOp("to-device", lambda xs: devices.moved(xs[0], target), 1)
    return each_array(lambda x: x if x.dtype == dtypes.STRING else op.on([x]), tree)


@library.define("%before-stages")
def _before_stages(*names: str) -> None:
    """One XLA program cannot give each device other code, so `jit` must interpret this call."""
    is_spread = len({*map(devices.full_name, names)}) > 1
    if is_spread and places.is_staging() and current_handler() is execute:
        hint = "compile each stage with jit, and call pipeline-execute outside"
        raise places.stop("a pipeline over several devices is run in", hint)
