import jax
import pytest


@pytest.fixture(autouse=True)
def in_64_bits():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def quickly_compiled(request):
    """Compiling is most of these tests' time. The `full` ones run optimized code."""
    flag = "jax_disable_most_optimizations"
    before = jax.config.read(flag)
    jax.config.update(flag, not request.node.get_closest_marker("full"))
    yield
    jax.config.update(flag, before)
