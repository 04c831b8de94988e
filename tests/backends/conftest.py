import pytest
import torch

from gpuaug.backends.choice import open_backend, resolve_device


@pytest.fixture(
    params=[
        pytest.param((name, device), id=f"{name}-{device}", marks=marks)
        for device, marks in (("cpu", ()), ("cuda", pytest.mark.gpu))
        for name in ("kornia", "dali")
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
