"""`erf` and `erfc` with plain slopes. Those of newer JAX mask bits, and do not export."""

from __future__ import annotations

import math

import jax
from jax import Array, lax


def _slope(x: Array) -> Array:
    return 2 / math.sqrt(math.pi) * lax.exp(-lax.square(x))


erf, erfc = jax.custom_jvp(lax.erf), jax.custom_jvp(lax.erfc)
erf.defjvps(lambda tangent, _, x: tangent * _slope(x))
erfc.defjvps(lambda tangent, _, x: -tangent * _slope(x))
