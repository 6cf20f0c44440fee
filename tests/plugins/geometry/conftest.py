import jax
import pytest


@pytest.fixture(autouse=True)
def in_64_bits():
    with jax.enable_x64(True):
        yield


@pytest.fixture(autouse=True)
def optimized_only_if_full(request):
    if not request.node.get_closest_marker("full"):
        request.getfixturevalue("quickly_compiled")
