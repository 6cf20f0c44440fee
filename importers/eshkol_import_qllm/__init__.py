"""The importers for qLLM's files, and a reference for each."""

import re
import zlib

from eshkol_port.plugin import Registry, hookimpl

_CONFIGURED = re.compile(rb'.{4}\0{4}\{.*"qllm"\s*:\s*"', re.DOTALL)


def _is_qlmw(head: bytes) -> bool:
    try:
        start = zlib.decompressobj(31).decompress(head, 4) if head[:2] == b"\x1f\x8b" else head
    except zlib.error:
        return False
    return start.startswith(b"WMLQ")


@hookimpl
def register(registry: Registry) -> None:
    registry.importer(
        "qllm",
        "eshkol_import_qllm.importer:import_file",
        suffixes=[".json", ".toml", ".safetensors"],
        recognises=lambda head: _CONFIGURED.match(head) is not None,
    )
    registry.importer(
        "qlmw", "eshkol_import_qllm.machine:import_file", suffixes=[".qlmw"], recognises=_is_qlmw
    )
    registry.reference("qllm", "eshkol_import_qllm.flax_reference:FlaxQllm")
    registry.reference("qlmw", "eshkol_import_qllm.machine_reference:NumpyMachine")
