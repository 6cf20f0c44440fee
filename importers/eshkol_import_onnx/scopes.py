"""The module of the original that a node came from, as far as its exporter says."""

from __future__ import annotations

import re

import onnx_ir as ir

_DYNAMO_SCOPES = "pkg.torch.onnx.name_scopes"


def scope_of(node: ir.Node) -> tuple[str, ...]:
    """Return a path such as ("encoder", "layer", "0", "attention")."""
    if _DYNAMO_SCOPES in node.metadata_props:  # Every enclosing module, then the op.
        modules = re.findall(r"'([^']*)'", node.metadata_props[_DYNAMO_SCOPES])[:-1]
        return tuple(filter(None, modules[-1].split("."))) if modules else ()
    path: list[str] = []
    for module in filter(None, (node.name or "").split("/")[:-1]):
        parts = module.split(".")
        # A container's child repeats the container's name: /classifier/classifier.1
        repeated = len(parts) - 1
        path += parts[repeated:] if repeated and path[-repeated:] == parts[:-1] else parts
    return tuple(path)
