import contextlib
import gc

import numpy as np
import pytest
import torch

import gpuaug
from tests.backends.programs import encoded, picture


@pytest.fixture(scope="session")
def jpegs():
    """Of unequal sizes. Every fourth is progressive, which DALI leaves to the host."""
    rng = np.random.default_rng(0)
    pictures = [picture(rng, rng.integers(28, 44, 2)) for _ in range(8)]
    return [encoded(pixels, progressive=n % 4 == 3) for n, pixels in enumerate(pictures)]


@pytest.fixture
def photos(jpegs):
    return [gpuaug.Image(file) for file in jpegs]


@pytest.fixture(params=["kornia", "dali", "cpu"])
def backend_name(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    return request.param


@pytest.fixture
def no_hidden_waits():
    """A context in which a hidden wait raises, on a real card too."""

    @contextlib.contextmanager
    def refusing():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return refusing


@pytest.fixture
def bytes_gained():
    """What each card holds beyond what it held before the test."""
    cards = range(torch.cuda.device_count())
    gc.collect()  # Or what earlier tests left in cycles would be counted, and then freed.
    before = [torch.cuda.memory_allocated(card) for card in cards]
    return lambda: sum(torch.cuda.memory_allocated(card) - before[card] for card in cards)
