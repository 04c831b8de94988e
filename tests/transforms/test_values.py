import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loading import levels, load, noise

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = noise(12, 17)
NORMALIZED = v2.Normalize(MEAN, STD)(PIXELS / 255)


@pytest.mark.parametrize(
    "before",
    [
        [],
        [T.ToTensor()],
        [T.PILToTensor(), T.ConvertImageDtype(torch.float32)],
        [T.ToImage(), T.ToDtype(torch.float32, scale=True), T.ToPureTensor()],
        [T.ToDtype(torch.uint16, scale=True)],
        [T.ToTensor(), T.ToDtype(torch.uint8, scale=True)],
    ],
    ids=repr,
)
def test_pixels_are_scaled_exactly_once(backend, before):
    transform = T.Compose([*before, T.Normalize(MEAN, STD)])
    assert_close(load([gpuaug.Image(PIXELS)], transform, backend)[0], NORMALIZED)


def test_to_dtype_without_scale_keeps_values(backend):
    batch = load([gpuaug.Image(PIXELS)], T.ToDtype(torch.float32), backend)
    assert torch.equal(batch[0], PIXELS.float())


def test_fill_is_in_the_units_of_its_step(backend):
    transform = T.Compose([T.Pad(1, 255), T.Normalize([0.5], [0.25]), T.Pad(1, -7)])
    image = load([gpuaug.Image(PIXELS)], transform, backend)[0]
    assert_close(image[:, 0, 0], torch.full((3,), -7.0))
    assert_close(image[:, 1, 1], torch.full((3,), 2.0))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_output_type_and_layout(backend, dtype, memory_format):
    options = {"dtype": dtype, "memory_format": memory_format}
    batch = load([gpuaug.Image(PIXELS)] * 2, T.Normalize(MEAN, STD), backend, **options)
    assert batch.is_contiguous(memory_format=memory_format)
    assert_close(batch[1], NORMALIZED.to(dtype))


def test_uint8_output_cannot_hold_normalized_values():
    with pytest.raises(gpuaug.SampleError, match="Drop Normalize"):
        load([gpuaug.Image(PIXELS)], T.Normalize(MEAN, STD), dtype=torch.uint8)


def test_normalize_names_a_wrong_channel_count(tmp_path):
    PIL.Image.new("L", (4, 4)).save(path := tmp_path / "grey.png")
    with pytest.raises(gpuaug.SampleError, match=r"grey\.png.*3 values.*1 channel"):
        levels(gpuaug.Image(path, mode="L"), T.Normalize(MEAN, STD))


@pytest.mark.parametrize(
    ("pixels", "white"),
    [
        (torch.randn(1, 32, 96, generator=torch.Generator().manual_seed(0)) * 1e4, 1),
        (noise(32, 96, 7).float() - 100, 1),
        (noise(32, 96, 5), 255),
        (noise(32, 96, 2), 255),
        ((noise(32, 96, 1).int() * 257).to(torch.uint16), 65535),
        (noise(32, 96, 1).short() * 10 - 1000, 1),
    ],
    ids=["unbounded", "seven floats", "five bytes", "two bytes", "uint16", "int16"],
)
def test_unusual_images_keep_their_values(backend, pixels, white):
    expected = pixels.float() / white
    assert_close(load([gpuaug.Image(pixels)], None, backend)[0], expected)
    # uint8 may be rounded after the resize; the rest differ by float32's error in coordinates.
    tolerance = 1 / 255 if white == 255 else 1e-4 * expected.abs().max().item()
    for ours, theirs in [
        (T.Resize((20, 50)), v2.Resize((20, 50))),
        (
            T.RandomRotation((20, 20)),
            v2.RandomRotation((20, 20), v2.InterpolationMode.BILINEAR, fill=None),
        ),
    ]:
        found = load([gpuaug.Image(pixels)], ours, backend)[0, :, 1:-1, 1:-1]
        assert_close(found, theirs(expected)[:, 1:-1, 1:-1], atol=tolerance, rtol=0)


def test_asarray_gives_the_leaf_in_its_own_type():
    pixels = np.arange(12, dtype=np.uint16).reshape(3, 4) * 5000
    flipped = T.RandomHorizontalFlip(1)(gpuaug.Image(pixels))
    assert flipped.shape == (3, 4)
    np.testing.assert_array_equal(np.asarray(flipped), pixels[:, ::-1], strict=True)
    assert np.asarray(T.ToTensor()(flipped)).dtype == np.float32
