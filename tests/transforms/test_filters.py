"""The Lanczos filter against Pillow's, and the area filter against OpenCV's."""

import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import InterpolationMode

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan import geometry
from gpuaug.plan.ops import Warp
from gpuaug.translation.libraries import Fixed
from tests.transforms.pictures import load


def errors(found, image, size, filter=PIL.Image.Resampling.LANCZOS):
    expected = np.array(image.resize(size[::-1], filter), float)
    return abs(found.permute(1, 2, 0).numpy() - expected)


@pytest.mark.parametrize("size", [(30, 41), (90, 100)])
@pytest.mark.parametrize("where", ["host", pytest.param("card", marks=pytest.mark.gpu)])
def test_it_is_pillows_filter_and_no_other(where, size):
    # Noise of low contrast tells the filters apart, and overshoots neither black nor white.
    pixels = np.random.default_rng(0).integers(64, 192, (48, 64, 3), np.uint8)
    image, device = PIL.Image.fromarray(pixels), "cpu" if where == "host" else "cuda"
    for name in ("kornia", "dali", "cpu")[: 3 if where == "host" else 1]:
        if name == "dali":
            pytest.importorskip("nvidia.dali")
        backend = {"backend": name, "device": device}
        (found,) = load([gpuaug.Image(pixels)], T.Resize(size, 1), backend, dtype=torch.uint8)
        # Pillow rounds between its two passes. DALI repeats the edge where it leaves taps out.
        assert errors(found, image, size)[5:-5, 5:-5].max() <= 2, name
        assert errors(found, image, size, PIL.Image.Resampling.BICUBIC).mean() > 1, name


@pytest.mark.parametrize("size", [(40, 50), (224, 224)])
def test_photos_are_within_two_levels_of_pillow(backend, shared_data, size):
    paths = sorted((shared_data / "photos").glob("*/*"))[::97][:3]
    resize = T.Resize(size, InterpolationMode.LANCZOS)
    batch = load([gpuaug.Image(path) for path in paths], resize, backend, dtype=torch.uint8)
    for found, path in zip(batch, paths, strict=True):
        assert errors(found, PIL.Image.open(path).convert("RGB"), size).mean() < 2


def test_masks_stay_nearest():
    ids = np.random.default_rng(0).integers(0, 9, (20, 30), np.uint8)
    found = np.asarray(T.Resize((40, 60), T.InterpolationMode.LANCZOS)(gpuaug.Mask(ids)))
    assert np.array_equal(found, ids.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("size", [(13, 20), (24, 32), (41, 30), (70, 150)])
def test_the_area_filter_is_opencvs(backend, size):
    cv2 = pytest.importorskip("cv2")
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    backward = geometry.scaling(1, (64 / size[1], 48 / size[0]))
    resize = Fixed(Warp(backward, np.array([size]), "bilinear", "area"))
    (found,) = load([gpuaug.Image(pixels)], resize, backend, dtype=torch.uint8)
    expected = cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_AREA).astype(int)
    assert abs(found.permute(1, 2, 0).numpy() - expected).max() <= 1
