"""A model as a Flax module."""

import jax
import numpy as np
import optax
from numpy.testing import assert_allclose, assert_array_equal

import eshkol_port
from eshkol_port import Model
from eshkol_port.model.port import Port
from support.optional import flax_nnx

nnx = flax_nnx()

SOURCE = """
(module affine
  (require eshkol/xla)
  (provide forward)
  (weight shift :role constant)
  (define (forward p [x : (Tensor f32 [n 2])]) (* (+ x p.shift) p.layers.0.scale)))
"""


def test_a_step_of_optax_moves_only_what_trains():
    weights = {"shift": np.float32([1, 2]), "layers.0.scale": np.float32([3, 4])}
    model, x = Model(Port({"model.esk": SOURCE}, weights)), np.float32([[10, 20]])
    module = eshkol_port.as_flax(model)
    assert len(jax.tree.leaves(nnx.state(module, nnx.Param))) == 1
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit(donate_argnums=0)
    def step(module, optimizer, x):
        total = nnx.grad(lambda module: jax.tree.leaves(module({"x": x}))[0].sum())
        optimizer.update(module, total(module))

    step(module, optimizer, x)
    scale = np.float32([3, 4]) - 0.1 * np.float32([11, 22])
    assert_allclose(*module.to_model()({"x": x}).values(), [[11, 22] * scale], rtol=1e-6)
    assert_array_equal(model.params["layers"][0]["scale"], [3, 4])
