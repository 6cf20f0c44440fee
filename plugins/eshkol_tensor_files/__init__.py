"""Files of tensors and nothing else: ESKM for named ones, ESKT for one, and plain safetensors."""

from operator import methodcaller

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.exporter("eskm", "eshkol_tensor_files.ports:write_eskm", suffixes=[".eskm"])
    registry.exporter("eskt", "eshkol_tensor_files.ports:write_eskt", suffixes=[".eskt"])
    for name, magic in {"eskm": b"ESKM", "eskt": b"TKSE"}.items():
        registry.importer(
            name,
            f"eshkol_tensor_files.ports:read_{name}",
            suffixes=[f".{name}"],
            recognises=methodcaller("startswith", magic),
        )
    target = "eshkol_tensor_files.ports:read_safetensors"
    registry.importer("weights", target, suffixes=[".safetensors"])
    registry.command("load-weights", "eshkol_tensor_files.command:load_weights")
    registry.module(
        "eshkol/tensor-files",
        "eshkol_tensor_files.procedures:module",
        prelude=["model-save", "model-load", "tensor-save", "tensor-load"],
    )
