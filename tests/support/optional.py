"""Packages that are installed, but may not work with the newest JAX."""

import pytest


def flax_nnx():
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
