"""The files in which Eshkol programs keep tensors: ESKM for named ones, and ESKT for one."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module(
        "eshkol/tensor-files",
        "eshkol_tensor_files.procedures:module",
        prelude=["model-save", "model-load", "tensor-save", "tensor-load"],
    )
