"""Which devices hold the weights and the batches. XLA derives what they must tell each other."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from eshkol_lang.errors import EshkolError, counted
from eshkol_lang.tuning.platforms import platform

_AXIS = "devices"


class Placement:
    """Each device gets a part of every batch, and a copy or with `shards` a part of each weight."""

    def __init__(self, count: int | None, shards: bool) -> None:
        available, self.processes = jax.devices(platform()), jax.process_count()
        self.count = count or (len(available) if shards or self.processes > 1 else 1)
        if self.count > len(available) or (self.processes > 1 and self.count != len(available)):
            raise EshkolError(
                "device",
                f"there {'is' if len(available) == 1 else 'are'}"
                f" {counted(len(available), 'device')}, and not {self.count}",
                hint="to simulate more on the CPU, set JAX_NUM_CPU_DEVICES before JAX starts",
            )
        self.shards = shards
        self._mesh = Mesh(np.array(available[: self.count]), (_AXIS,))

    def _along(self, axis: int | None) -> NamedSharding:
        axes = [] if axis is None else [*[None] * axis, _AXIS]
        return NamedSharding(self._mesh, PartitionSpec(*axes))

    def _of_weight(self, x: Any) -> NamedSharding:
        axes = [
            n for n, size in enumerate(x.shape) if self.shards and size and size % self.count == 0
        ]
        return self._along(max(axes, key=lambda n: x.shape[n], default=None))

    def _of_batch(self, x: Any) -> NamedSharding:
        return self._along(0 if x.ndim and len(x) % self.count == 0 else None)

    def _put(self, tree: Any, sharding_of: Any) -> Any:
        def put(x: Any) -> jax.Array:
            host = np.asarray(x)
            return jax.make_array_from_callback(host.shape, sharding_of(host), host.__getitem__)

        return tree if self.count == 1 else jax.tree.map(put, tree)

    def weights(self, tree: Any) -> Any:
        return self._put(tree, self._of_weight)

    def batch(self, tree: Any) -> Any:
        return self._put(tree, self._of_batch)

    def kept(self, tree: Any) -> Any:
        """In compiled code, have results lie as `weights` would put them."""
        if self.count == 1:
            return tree
        return jax.lax.with_sharding_constraint(tree, jax.tree.map(self._of_weight, tree))

    def gathered(self, tree: Any) -> Any:
        """Return the arrays whole, in this process's memory. Every process must ask.

        They may be views, which must not outlast the next step.
        """

        def whole(x: Any) -> np.ndarray:
            is_here = (
                not isinstance(x, jax.Array) or x.is_fully_addressable or x.is_fully_replicated
            )
            return np.asarray(x if is_here else multihost_utils.process_allgather(x, tiled=True))

        return jax.tree.map(whole, tree)

    def of_each(self, numbers: Sequence[int]) -> np.ndarray:
        """Return a row of `numbers` for each process."""
        own = np.array(numbers, np.int64)
        return own[None] if self.processes == 1 else multihost_utils.process_allgather(own)
