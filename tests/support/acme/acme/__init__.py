"""A third party's plugin. Of eshkol-port it imports only `eshkol_port.plugin`."""

from eshkol_port.plugin import Registry, hookimpl


@hookimpl
def register(registry: Registry) -> None:
    registry.module("acme/ops", "acme.parts:module")
    registry.operator("com.acme.RowNorm", "acme.parts:row_norm")
    registry.manifold("positive", "acme.parts:Positive")
    registry.optimizer("acme-descent", "acme.parts:descent")
    registry.importer("acme", "acme.parts:read", suffixes=[".acme"])
    registry.exporter("acme", "acme.parts:write", suffixes=[".acme"])
    registry.reference("acme", "acme.parts:InNumpy")
    registry.fetcher("acme", "acme.parts:fetch")
