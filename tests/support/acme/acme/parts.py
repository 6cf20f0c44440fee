"""An .acme file is JSON with a positive matrix `w`. The model is the length of each row of x w."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from eshkol_port.plugin import BuiltinModule, EshkolError, Fetched, Port, TensorType, op

SOURCE = """(require eshkol/xla eshkol/geometry acme/ops)
(provide forward)

(weight w [{rows} {columns}] :manifold (make-manifold 'positive))

(define (forward p [x : (Tensor f32 [batch {rows}])])
  (record :length (row-norm (matmul x p.w))))
"""


@jax.custom_jvp
def _norm(x):
    return jnp.sqrt(jnp.sum(x * x, -1))


_norm.defjvps(lambda change, length, x: jnp.sum(x * change, -1) / length)


@op("row-norm", rule=lambda x: TensorType(x.dtype, x.shape[:-1]), module="acme/ops")
def row_norm(x: Array, /) -> Array:
    """The length of each row."""
    return _norm(x)


module = BuiltinModule(ops=[row_norm])


class Positive:
    """Positive coordinates, in which distance is that of their logarithms."""

    def project(self, x):
        return jnp.maximum(abs(x), 1e-6)

    def contains(self, x):
        return (x > 0).all(-1)

    def is_saturated(self, x):
        return (x <= 1e-6).any(-1)

    def riemannian_gradient(self, x, gradient):
        return x * x * gradient

    def inner(self, x, u, v):
        return jnp.sum(u * v / (x * x), -1)

    def squared_speed(self, x, v):
        return (v / x) ** 2

    def advance(self, x, v, carried):
        return x * jnp.exp(v / x), carried * jnp.exp(v / x)


def descent(settings):
    settings.refuse_all_but("manifolds")
    rate = settings.learning_rate or 1e-3

    def update(gradients, state, params):
        steps = {path: -rate * gradient for path, gradient in gradients.items()}
        for path, manifold in (settings.manifolds(params) if settings.manifolds else {}).items():
            step = manifold.riemannian_gradient(x := params[path], steps[path])
            steps[path] = manifold.advance(x, step, step)[0] - x
        return steps, state

    return optax.GradientTransformation(lambda params: (), update)


def _matrix(path):
    try:
        return np.float32(json.loads(path.read_bytes())["w"])
    except (ValueError, KeyError, TypeError):
        raise EshkolError("file", f"{path} holds no matrix w") from None


def read(path):
    rows, columns = (w := _matrix(path)).shape
    return Port({"model.esk": SOURCE.format(rows=rows, columns=columns)}, {"w": w})


def write(export, path):
    path.write_text(json.dumps({name: x.tolist() for name, x in export.in_order()}))


def fetch(address, *, suffixes):
    if not (path := Path(address.removeprefix("acme://") + ".acme")).is_file():
        raise EshkolError("file", f"there is no {address}")
    return Fetched(path, {"address": address})


class InNumpy:
    name = "acme in NumPy"

    def __init__(self, path):
        self.w = _matrix(path)

    def __call__(self, inputs):
        return {"length": np.linalg.norm(inputs["x"] @ self.w, axis=-1)}

    def weights(self):
        return {"w": self.w}

    def gradients(self, inputs, cotangents):
        y = inputs["x"] @ self.w
        slope = y * (cotangents["length"] / np.linalg.norm(y, axis=-1))[:, None]
        return {"x": slope @ self.w.T, "w": inputs["x"].T @ slope}
