"""What only a real CUDA device can show."""

import gc

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug.backends.checks.verdicts import examine
from tests.backends.programs import encoded, picture

pytestmark = pytest.mark.gpu


@pytest.fixture(params=["kornia", "dali", "auto"])
def make_loader(request):
    if request.param == "dali":
        pytest.importorskip("nvidia.dali")
    rng = np.random.default_rng(0)
    files = [encoded(picture(rng, rng.integers(200, 500, 2))) for _ in range(48)]
    transform = T.Compose([T.RandomResizedCrop(128), T.RandomRotation(30)])
    return lambda **more: gpuaug.DataLoader(
        [gpuaug.Image(file) for file in files],
        batch_size=8, transform=transform, seed=1, device="cuda", backend=request.param, **more,
    )  # fmt: skip


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_reads_around_slow_work_equal_a_synchronised_run(make_loader, side_stream, cache):
    with make_loader(cache=cache) as loader:
        expected = [batch.cpu() for _ in range(2) for batch in loader]
    reads = []
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    with make_loader(cache=cache) as loader, torch.cuda.stream(stream):
        for _ in range(2):
            for batch in loader:
                before = batch.clone()
                torch.cuda._sleep(50_000_000)
                reads.append((before, batch.clone()))
                del batch  # Its memory must not be reused while the second read is queued.
    torch.cuda.synchronize()
    for (before, after), batch in zip(reads, expected, strict=True):
        assert torch.equal(before.cpu(), batch)
        assert torch.equal(after.cpu(), batch)


def test_device_memory_levels_off_and_is_released(make_loader):
    def in_use():
        gc.collect()
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()  # This counts DALI's pool too.
        return total - free

    gc.collect()  # Or what earlier tests left in cycles would be counted, and then freed.
    before, used = torch.cuda.memory_allocated(), []
    with make_loader() as loader:
        for _ in range(50):
            assert sum(len(batch) for batch in loader) == 48
            used.append(in_use())
    # The allocators grow in blocks, and a late unlucky batch may still cost one.
    assert used[-1] <= used[14] + 64 * 2**20
    assert in_use() <= used[-1]
    assert torch.cuda.memory_allocated() == before


def test_every_installed_path_passes_the_self_check():
    verdicts = examine(["kornia", "triton", "dali", "cpu"], torch.device("cuda", 0))
    assert [str(v) for v in verdicts.values() if v.status not in ("ok", "missing")] == []
