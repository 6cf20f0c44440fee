import jax
import pytest


@pytest.fixture(autouse=True)
def in_64_bits():
    with jax.enable_x64(True):
        yield
