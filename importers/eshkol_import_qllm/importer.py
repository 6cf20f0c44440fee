"""A qLLM's tensors and configuration, from safetensors or from a manifest of raw dumps."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np

from eshkol_import_qllm.manifest import read_manifest
from eshkol_lang.errors import EshkolError
from eshkol_lang.tensors.abstract import TensorType
from eshkol_port.files import arrays, identify
from eshkol_port.model.port import Original, Port
from eshkol_port.porting.skeleton import port_weights
from eshkol_qllm.config import METADATA_KEY, Config, read_config
from eshkol_qllm.porting import port


@dataclass(frozen=True)
class Contents:
    """`files` are the other files that hold the tensors."""

    config: Config | None
    types: Mapping[str, TensorType]
    load: Callable[[], Mapping[str, np.ndarray]]
    files: list[str] = field(default_factory=list)
    metadata: Mapping[str, str] = field(default_factory=dict)


def contents_of(path: Path) -> Contents:
    if identify.head_of(path)[4:9] == b"\0\0\0\0{" or path.suffix == ".safetensors":
        text = (metadata := arrays.read_metadata(path)).get(METADATA_KEY)
        config = None if text is None else read_config(text, str(path))
        load = partial(arrays.read_safetensors, path)
        return Contents(config, arrays.read_types(path), load, metadata=metadata)
    document, dumps = read_manifest(path)
    return Contents(
        None if document is None else read_config(document, str(path)),
        {dump.view.name: dump.view.type for dump in dumps},
        lambda: {dump.view.name: dump.read() for dump in dumps},
        sorted({dump.location for dump in dumps}),
    )


def import_file(path: Path, *, exact: bool = False) -> Port:
    found = contents_of(path)
    if found.config:
        config = replace(found.config, exact=exact or found.config.exact)
        made = port(config, found.types, found.load, str(path), found.metadata)
    elif exact:
        raise EshkolError("usage", f"{path} has no configuration, so --exact means nothing")
    else:
        made = port_weights([*found.load().items()], found.metadata)
    digests = {name: identify.sha256(path.parent / name) for name in found.files}
    original = Original("qllm" if found.config else "weights", data_sha256=digests)
    return replace(made, provenance=replace(made.provenance, original=original))
