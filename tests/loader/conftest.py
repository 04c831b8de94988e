import sys

import pytest

import gpuaug
from tests.loader.helpers import AUGMENT, Leftovers, Noise


@pytest.fixture(scope="session")
def _first_use():
    """Compile the kernels, and let libraries open whatever they keep for good."""
    list(gpuaug.DataLoader(Noise(2), transform=AUGMENT, backend="cpu", device="cpu"))


@pytest.fixture
def leftovers(_first_use):
    if sys.platform != "linux":
        pytest.skip("lists descriptors through /proc")
    return Leftovers()
