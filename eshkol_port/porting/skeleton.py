"""The port of a file that holds only weights: a source for its owner to fill in."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from eshkol_lang.tensors.abstract import type_of
from eshkol_port.model.port import SOURCE_FILE, Outside, Port, Provenance
from eshkol_port.porting.paths import paths_for

_SOURCE = """\
;; The original held only weights. Write what they compute in `forward`, and give each input a
;; type, as in [x : (Tensor f32 [batch 10])].
{listed}

(module model
  (require eshkol/xla)
  (provide forward)

  (define (forward p x)
    (error "this model has only weights so far: write its forward function in model.esk")))
"""


def port_weights(
    named: Sequence[tuple[str, np.ndarray]], metadata: Mapping[str, str] | None = None
) -> Port:
    """Every name is recorded, even one that is its own path, so that export keeps their order."""
    paths = paths_for([name for name, _ in named])
    weights = {path: array for path, (_, array) in zip(paths, named, strict=True)}
    outside = {path: Outside(name) for path, (name, _) in zip(paths, named, strict=True)}
    listed = "\n".join([";;", *(f";;   p.{path} : {type_of(x)}" for path, x in weights.items())])
    return Port(
        {SOURCE_FILE: _SOURCE.format(listed=listed)},
        weights,
        Provenance(weights=outside, metadata=metadata or {}),
        notes=(f"the file holds only weights: write what they compute in {SOURCE_FILE}",),
    )
