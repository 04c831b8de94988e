import pytest
import torch

from gpuaug.backends.choice import open_backend, resolve_device


@pytest.fixture(
    params=[
        pytest.param(("kornia", "cpu"), id="kornia-cpu"),
        pytest.param(("dali", "cpu"), id="dali-cpu"),
        pytest.param(("kornia", "cuda"), id="kornia-cuda", marks=pytest.mark.gpu),
        pytest.param(("dali", "cuda"), id="dali-cuda", marks=[pytest.mark.gpu, pytest.mark.sweep]),
    ]
)
def open_batched(request):
    """Opens each backend that works a batch at a time, given a memory format."""
    name, device = request.param
    if name == "dali":
        pytest.importorskip("nvidia.dali")
    backends = []

    def open_one(memory_format=torch.contiguous_format):
        backends.append(open_backend(name, resolve_device(device), memory_format))
        return backends[-1]

    yield open_one
    for backend in backends:
        backend.close()
