"""Curved spaces."""

from eshkol_port.plugin import Registry, hookimpl

_MANIFOLD_NAMES = (
    *("make-euclidean-manifold", "make-hyperbolic-manifold", "make-spherical-manifold"),
    *("manifold-type", "manifold-dimension", "manifold-curvature"),
    *("manifold-sectional-curvature", "manifold-scalar-curvature"),
    *("manifold-distance", "manifold-exp-map", "manifold-log-map", "manifold-parallel-transport"),
    *("metric-component", "manifold-metric", "manifold-metric-inverse"),
    *("christoffel-symbol", "manifold-christoffel"),
    *("ricci-component", "manifold-ricci", "riemann-component"),
)


@hookimpl
def register(registry: Registry) -> None:
    registry.module("core/manifold", "eshkol_geometry.modules:manifold", prelude=_MANIFOLD_NAMES)
