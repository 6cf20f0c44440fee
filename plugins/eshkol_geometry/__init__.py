"""Curved spaces, for JAX and for Eshkol. A curvature has its own sign: the ball's is negative."""

from typing import TYPE_CHECKING

from eshkol_port._lazy import lazy_attributes
from eshkol_port.plugin import Registry, hookimpl

if TYPE_CHECKING:
    from eshkol_geometry.attention import geodesic_attention
    from eshkol_geometry.ball import Ball
    from eshkol_geometry.flat import Euclidean
    from eshkol_geometry.lorentz import Lorentz
    from eshkol_geometry.means import frechet_mean
    from eshkol_geometry.product import Product
    from eshkol_geometry.sphere import Sphere
    from eshkol_geometry.stiefel import Stiefel

__all__ = [
    "Ball",
    "Euclidean",
    "Lorentz",
    "Product",
    "Sphere",
    "Stiefel",
    "frechet_mean",
    "geodesic_attention",
]

__getattr__ = lazy_attributes(
    __name__,
    {
        "eshkol_geometry.attention": ["geodesic_attention"],
        "eshkol_geometry.ball": ["Ball"],
        "eshkol_geometry.flat": ["Euclidean"],
        "eshkol_geometry.lorentz": ["Lorentz"],
        "eshkol_geometry.means": ["frechet_mean"],
        "eshkol_geometry.product": ["Product"],
        "eshkol_geometry.sphere": ["Sphere"],
        "eshkol_geometry.stiefel": ["Stiefel"],
    },
)

_QLLM_NAMES = (
    *("hyperbolic-distance", "hyperbolic-exp-map", "hyperbolic-log-map", "mobius-add"),
    *("poincare-distance", "poincare-exp-map", "poincare-log-map"),
    *("project-to-ball", "project-to-tangent"),
)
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
    registry.module("eshkol/geometry", "eshkol_geometry.modules:geometry", prelude=_QLLM_NAMES)
    registry.manifold("euclidean", "eshkol_geometry.flat:Euclidean")
    registry.manifold("poincare", "eshkol_geometry.ball:Ball")
    registry.manifold("lorentz", "eshkol_geometry.lorentz:Lorentz")
    registry.manifold("sphere", "eshkol_geometry.sphere:Sphere")
    registry.manifold("stiefel", "eshkol_geometry.stiefel:Stiefel")
    registry.manifold("product", "eshkol_geometry.product:Product")
