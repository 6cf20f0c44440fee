"""The devices of a command: simulated on the CPU, or those of several processes."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from eshkol_lang.errors import EshkolError
from eshkol_port.cli.terminal import FAILED, tell

_SECONDS_TO_MEET, _SECONDS_OF_SILENCE = 300, 30


@contextmanager
def joined(
    devices: int | None, coordinator: str | None, processes: int | None, process_id: int | None
) -> Iterator[None]:
    import jax

    if len({each is None for each in (coordinator, processes, process_id)}) > 1:
        raise EshkolError("usage", "--coordinator, --processes and --process-id go together")
    if processes is not None and not 0 <= (process_id or 0) < processes:
        raise EshkolError("usage", f"--process-id must be from 0 to {processes - 1}")
    if devices and devices > (processes or 1):
        with suppress(RuntimeError):  # JAX has started, and has the devices that it has.
            jax.config.update("jax_num_cpu_devices", devices // (processes or 1))
    if coordinator is None:
        yield
        return
    if not coordinator.rpartition(":")[2].isdigit():
        raise EshkolError("usage", f"--coordinator is HOST:PORT, got {coordinator}")
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            cluster_detection_method="deactivate",
            initialization_timeout=_SECONDS_TO_MEET,
            heartbeat_timeout_seconds=_SECONDS_OF_SILENCE,
        )
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(word in str(error).lower() for word in ("gloo", "nccl", "coordinat")):
            raise
        hint = "start them all again, with --resume"
        tell(str(EshkolError("training", "another process of this run has stopped", hint=hint)))
        os._exit(FAILED)  # At a normal exit, JAX would wait for it.
