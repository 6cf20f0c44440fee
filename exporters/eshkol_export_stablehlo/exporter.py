"""A model as one StableHLO module, with its weights as constants."""

from __future__ import annotations

from pathlib import Path

import jax
from jax.extend.mlir import serialize_portable_artifact
from jaxlib.mlir.dialects import stablehlo

from eshkol_export_stablehlo import TEXT, modules
from eshkol_export_stablehlo.replay import FIX_THEM, Replay
from eshkol_lang.errors import EshkolError
from eshkol_port.plugin import Export


def write(export: Export, path: Path) -> None:
    export.refuse_opset("StableHLO")
    graph = export.record()
    replay = Replay(graph)

    def model(*inputs: jax.Array) -> list[jax.Array]:
        return replay(*inputs)

    try:
        exported = jax.export.export(jax.jit(model, keep_unused=True), platforms=["cpu"])(
            *replay.types()
        )
    except (ValueError, NotImplementedError) as error:
        reason = replay.symbols.renamed(str(error))
        message = f"this cannot be written as StableHLO: {reason}"
        raise EshkolError("unsupported", message, hint=FIX_THEM) from None
    with modules.opened(exported.mlir_module_serialized) as module:
        modules.name_ends(module, [*graph.inputs], [*graph.outputs])
        text = module.operation.get_asm(enable_debug_info=False)  # It would name files of ours.
    if path.suffix.lower() == TEXT:
        path.write_text(text, "utf-8")
    else:
        older = stablehlo.StablehloCompatibilityRequirement.WEEK_12
        version = stablehlo.get_version_from_compatibility_requirement(older)
        path.write_bytes(serialize_portable_artifact(text, version))
