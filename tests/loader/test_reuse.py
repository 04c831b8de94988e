"""A dataset may write each sample to the same memory."""

import tracemalloc

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import gpuaug
from gpuaug import transforms as T
from tests.loader.helpers import Calls, Stream

pytestmark = pytest.mark.filterwarnings("error:.*each other's pixels")

CORNER = T.CenterCrop(2)
LEAVES = {
    "array": lambda buffer: gpuaug.Image(buffer),
    "tensor": lambda buffer: gpuaug.Image(torch.from_numpy(buffer).permute(2, 0, 1)),
    "part": lambda buffer: gpuaug.Image(buffer[:6, :6]),
    "recorded": lambda buffer: T.RandomHorizontalFlip()(gpuaug.Image(buffer)),
    "mask": lambda buffer: gpuaug.Mask(buffer[..., :1]),
    "depth": lambda buffer: gpuaug.Depth(buffer[..., :1]),
    "masks": lambda buffer: gpuaug.Masks(buffer[None, ..., 0]),
    "tv_tensor": lambda buffer: tv_tensors.Image(torch.from_numpy(buffer).permute(2, 0, 1)),
    "marked": lambda buffer: buffer,
}


def writing(buffers, leaf=gpuaug.Image):
    def sample(index):
        buffer = buffers[index % len(buffers)]
        buffer[:] = index % 256
        return leaf(buffer), index % 256

    return sample


def wrong(dataset, batch_size=4, **options):
    loader = gpuaug.DataLoader(
        dataset, batch_size, transform=CORNER, dtype=torch.uint8, device="cpu", **options
    )
    pairs = (pair for batch in loader for pair in zip(*batch, strict=True))
    return [int(index) for pixels, index in pairs if (pixels != index).any()]


@pytest.mark.parametrize("name", LEAVES)
@pytest.mark.parametrize("side", [8, 320])
def test_each_sample_keeps_its_pixels(name, side):
    dataset = Calls(writing(np.zeros((1, side, side, 3), np.uint8), LEAVES[name]))
    assert not wrong(dataset, leaves={0: gpuaug.Image} if name == "marked" else None)


@pytest.mark.parametrize("kind", [Calls, Stream])
@pytest.mark.parametrize("options", [{}, {"timeout": 120}, {"num_workers": 1}])
def test_a_ring_of_buffers_holds_past_the_trial_wherever_it_is_fetched(kind, options):
    ring = np.zeros((30, 64, 64, 3), np.uint8)
    assert not wrong(kind(writing(ring), 1200), 64, **options)


def test_a_reuse_that_begins_late_is_harmless_if_small_and_told_of_if_large():
    def dataset(side):
        fixed, sample = (
            np.zeros((320, 320, 3), np.uint8),
            writing(np.zeros((1, side, side, 3), "B")),
        )
        return Calls(lambda index: sample(index) if index > 512 else (gpuaug.Image(fixed), 0), 700)

    assert not wrong(dataset(8), 16)
    with pytest.warns(gpuaug.GpuaugWarning, match="each other's pixels"):
        assert len(wrong(dataset(320), 16)) <= 3 * 16


@pytest.mark.parametrize("kind", ["views", "list", "tensor", "memmap"])
def test_large_arrays_that_stay_as_they_are_go_uncopied(kind, tmp_path):
    shape = (8, 1024, 1024, 3)
    images = np.memmap(tmp_path / "a", "B", "w+", shape=shape)
    if kind != "memmap":
        images = torch.zeros(shape, dtype=torch.uint8).numpy() if kind == "tensor" else images + 0
    images = [np.array(image) for image in images] if kind == "list" else images
    dataset = Calls(lambda index: gpuaug.Image(images[index % 8]), 48)
    loader = gpuaug.DataLoader(dataset, 4, transform=CORNER, device="cpu")
    list(loader)
    images[0][:] = 255  # Between passes, no leaf needs them.
    tracemalloc.start()
    try:
        assert next(iter(list(loader)))[0].min() == 1
        assert tracemalloc.get_traced_memory()[1] < images[0].nbytes
    finally:
        tracemalloc.stop()
