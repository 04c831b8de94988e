"""How the loader's work on a card is ordered against the user's."""

import threading

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug.device import DeviceStream
from tests.backends.programs import encoded

pytestmark = pytest.mark.gpu

SLOW = 50_000_000  # Cycles: some tens of milliseconds.
CROP = T.CenterCrop(24)


@pytest.mark.parametrize("cache", [None, "device"])
@pytest.mark.parametrize("side_stream", [False, True])
def test_reads_around_slow_work_equal_a_synchronised_run(photos, backend_name, side_stream, cache):
    options = {"transform": CROP, "backend": backend_name, "cache": cache}
    with gpuaug.DataLoader(photos, 2, **options) as loader:
        expected = [batch.cpu() for batch in loader]
    reads = []
    stream = torch.cuda.Stream() if side_stream else torch.cuda.current_stream()
    with gpuaug.DataLoader(photos, 2, **options) as loader, torch.cuda.stream(stream):
        for _ in range(2):
            for batch in loader:
                before = batch.clone()
                torch.cuda._sleep(SLOW)
                reads.append((before, batch.clone()))
                del batch  # Its memory must not be reused while the second read is queued.
    torch.cuda.synchronize()
    for (before, after), batch in zip(reads, 2 * expected, strict=True):
        assert torch.equal(before.cpu(), batch)
        assert torch.equal(after.cpu(), batch)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("computed_on", ["default stream", "side stream"])
def test_a_pass_follows_the_work_that_was_queued_when_it_began(photos, computed_on, workers):
    level = torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    transform = T.Compose([CROP, T.ToTensor(), T.Lambda(lambda image: image * 0 + level)])
    stream = torch.cuda.Stream() if computed_on == "side stream" else None
    options = {"transform": transform, "backend": "kornia", "num_workers": workers}
    with gpuaug.DataLoader(photos[:2], 2, **options) as loader:
        for epoch in (1, 2):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(SLOW)
                level.add_(1)
                batches = iter(loader)
            assert [batch.cpu().unique().tolist() for batch in batches] == [[epoch]]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32])
def test_a_cached_mask_is_never_read_back(dtype, no_hidden_waits):
    ids = np.eye(8, dtype=np.uint8)
    samples = [gpuaug.Mask(encoded(ids, "PNG"), dtype=dtype)]
    samples.append(gpuaug.Mask(encoded(ids.astype(np.int32), "TIFF"), dtype=dtype))
    with gpuaug.DataLoader(samples, 2, cache="device", backend="kornia") as loader:
        with no_hidden_waits():
            batches = [batch for _ in range(2) for batch in loader]
        assert loader.stats().cache_hits == 2
    assert [(batch.cpu() == torch.eye(8)).all() for batch in batches] == [True, True]


@pytest.mark.parametrize(
    ("ids", "dtype", "problem"),
    [
        (np.uint8(2), torch.bool, "2 does not fit"),
        (np.int32(-300), torch.uint8, "-300 does not fit"),
        (np.float32(1.5), torch.int64, "fractions"),
    ],
)
def test_a_cached_mask_is_checked_in_every_pass(tmp_path, ids, dtype, problem):
    np.save(path := tmp_path / "ids.npy", np.full((4, 4), ids))
    samples = [gpuaug.Mask(path, dtype=dtype)]
    with gpuaug.DataLoader(samples, cache="device", backend="kornia") as loader:
        for _ in range(2):
            with pytest.raises(gpuaug.SampleError, match=problem):
                next(iter(loader))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_cpu_backend_uploads_without_the_users_stream(photos, layout, no_hidden_waits, card):
    options = {"transform": CROP, "backend": "cpu", "memory_format": layout, "cache": "device"}
    with gpuaug.DataLoader(photos, 4, **options) as loader, no_hidden_waits():
        found = [batch for _ in range(2) for batch in loader]
    if card is not None:
        assert [launch.name for launch in card.launches] == ["upload"] * 4
        assert torch.cuda.current_stream() not in {launch.stream for launch in card.launches}
        assert threading.current_thread().name not in card.waiting_threads
    assert all(batch.is_cuda and batch.is_contiguous(memory_format=layout) for batch in found)
    expected = list(gpuaug.DataLoader(photos, 4, device="cpu", **options))
    torch.testing.assert_close(found, 2 * expected, atol=0, rtol=0, check_device=False)


def test_a_stream_waits_for_its_work_even_after_an_error():
    made = []

    def fail_midway():
        with DeviceStream(torch.device("cuda", 0)).working():
            torch.cuda._sleep(SLOW)
            made.append(torch.ones(4, device="cuda"))
            raise KeyError

    with pytest.raises(KeyError):
        fail_midway()
    assert made[0].tolist() == [1] * 4


def test_pinning_comes_after_a_mixer_that_needs_the_batchs_tags(photos):
    sample = photos[0], {"boxes": gpuaug.Boxes([[0, 0, 28, 28]]), "labels": [1]}
    options = {"pin_memory": True, "batch_transform": T.Mosaic(), "backend": "kornia"}
    ((images, target),) = gpuaug.DataLoader([sample] * 4, 4, **options)
    assert images.is_cuda
    assert all(len(boxes) > 1 and boxes.is_pinned() for boxes in target["boxes"])


@pytest.mark.parametrize("cache", [None, "device"])
def test_memory_stays_level_and_close_releases_it(photos, backend_name, cache, bytes_gained):
    held = []
    with gpuaug.DataLoader(photos, 8, transform=CROP, backend=backend_name, cache=cache) as loader:
        for _ in range(4):
            assert sum(len(batch) for batch in loader) == 8
            held.append(bytes_gained())
    assert held[-1] <= held[0]
    assert bytes_gained() == 0


@pytest.mark.sweep
def test_the_allocators_pools_level_off(photos, backend_name):
    def in_use():
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()  # This counts DALI's pool too.
        return total - free

    transform, used = T.RandomResizedCrop(32), []
    with gpuaug.DataLoader(photos, 4, transform=transform, backend=backend_name) as loader:
        for _ in range(50):
            list(loader)
            used.append(in_use())
    # The allocators grow in blocks, and a late unlucky batch may still cost one.
    assert used[-1] <= used[14] + 64 * 2**20
    assert in_use() <= used[-1]


@pytest.mark.standin
@pytest.mark.parametrize("rows", [2, 6])
def test_a_cached_batch_is_one_upload_and_one_kernel(photos, rows, card):
    pytest.importorskip("triton", minversion="3.6")
    steps = [T.RandomResizedCrop(32), T.RandomHorizontalFlip(), T.Normalize(0.5, 0.2)]
    options = {"transform": T.Compose(steps), "cache": "device", "backend": "kornia"}
    with gpuaug.DataLoader(photos[:rows], rows, **options) as loader:
        list(loader)
        card.launches.clear()
        list(loader)
    assert [launch.name for launch in card.launches] == ["upload", "triton images"]


def exhausted(*_):
    raise torch.OutOfMemoryError


@pytest.mark.parametrize("where", ["function", "pinning", "mixer"])
def test_a_full_card_is_never_a_bad_sample(photos, where, monkeypatch):
    options = {"transform": CROP, "backend": "kornia", "on_error": "skip"}
    if where == "function":
        options["transform"] = T.Compose([CROP, T.Lambda(exhausted)])
    elif where == "pinning":
        options["backend"] = "cpu"
        monkeypatch.setattr("gpuaug.backends.cpu.staging", exhausted)
    else:
        pytest.importorskip("triton", minversion="3.6")
        options["batch_transform"] = T.MixUp(labels_getter=None)
        monkeypatch.setattr("gpuaug.transforms.mixing.kernel.upload", exhausted)
    with (
        gpuaug.DataLoader(photos[:2], 2, **options) as loader,
        pytest.raises(torch.OutOfMemoryError),
    ):
        list(loader)


def test_pinning_leaves_text_alone(photos):
    samples = [(photo, "a name", 1) for photo in photos[:2]]
    with gpuaug.DataLoader(samples, 2, transform=CROP, backend="cpu", pin_memory=True) as loader:
        ((_, names, labels),) = loader
    assert (list(names), labels.is_pinned()) == (["a name"] * 2, True)
