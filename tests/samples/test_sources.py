"""Where an array's channels lie, and what becomes of the holes in a depth map."""

from functools import partial

import numpy as np
import PIL.Image
import pytest
import torch

import gpuaug
from gpuaug import GpuaugWarning
from gpuaug import transforms as T
from tests.loading import load

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

HOLED = np.array([[0, 0, 10, 10]] * 2, np.float32)
FLAT = np.full((8, 8), 10, np.float32)
TURN = T.RandomRotation((30, 30), interpolation="bilinear")


def values(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize("shape", [(3, 16, 16), (2, 64, 64), (6, 64, 64), (13, 20, 30), (9, 9, 9)])
def test_an_array_that_may_have_its_channels_first_is_told(shape):
    with pytest.warns(GpuaugWarning, match="channel_axis=0"):
        assert gpuaug.Image(values(*shape)).shape == shape


def test_a_tensor_that_may_have_its_channels_last_is_told():
    with pytest.warns(GpuaugWarning, match=r"read as \(C, H, W\)"):
        gpuaug.Image(torch.zeros(16, 16, 3))


@pytest.mark.parametrize("shape", [(3, 4, 3), (64, 48, 13), (9, 9, 200), (1, 1, 4)])
def test_a_plain_reading_is_quiet(shape):
    assert gpuaug.Image(values(*shape)).shape == shape
    assert gpuaug.Image(torch.from_numpy(values(*shape)).permute(2, 0, 1)).shape == shape


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize("shape", [(3, 32, 32), (6, 64, 64), (32, 32, 3)])
def test_channel_axis_decides(shape, axis, wrap):
    array = values(*shape)
    batch = load([gpuaug.Image(wrap(array), channel_axis=axis)])
    np.testing.assert_array_equal(batch[0], np.moveaxis(array, axis, 0))


def test_a_datasets_files_take_channel_axis_through_leaves(tmp_path):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/0.npy", array := values(13, 20, 20))
    dataset = gpuaug.datasets.ImageFolder(tmp_path)
    images, _ = load(dataset, leaves={0: partial(gpuaug.Image, mode="unchanged", channel_axis=0)})
    np.testing.assert_array_equal(images[0], array)


def test_a_map_may_have_one_channel_first(tmp_path):
    np.save(tmp_path / "a.npy", array := values(1, 20, 30))
    np.testing.assert_array_equal(load([gpuaug.Depth(array)])[0], array)
    file = gpuaug.Image(tmp_path / "a.npy", mode="unchanged", channel_axis=0)
    np.testing.assert_array_equal(load([gpuaug.Depth(file)])[0], array)


def test_options_are_checked():
    with pytest.raises(ValueError, match="channel_axis"):
        gpuaug.Image(values(4, 4, 3), channel_axis=1)
    with pytest.raises(ValueError, match="interpolation"):
        gpuaug.Depth(FLAT, interpolation="cubic")


@pytest.mark.parametrize("depth", [10, 2.5, 1000])
@pytest.mark.parametrize(("pixels", "step"), [(HOLED, T.Resize((2, 7))), (FLAT, TURN)])
def test_nearest_depth_invents_no_distance(backend, pixels, step, depth):
    batch = load([gpuaug.Depth(pixels / 10 * depth, interpolation="nearest")], step, backend)
    assert batch.dtype == torch.float32
    assert batch.shape[:2] == (1, 1)
    assert batch.unique().tolist() == [0, depth]


def test_nearest_depth_takes_its_own_fill(backend):
    depth = gpuaug.Depth(FLAT, fill=np.nan, interpolation="nearest")
    assert load([gpuaug.Depth(depth)], TURN, backend).nan_to_num(-1).unique().tolist() == [-1, 10]
    pad = T.Pad(1, fill={gpuaug.Mask: 255, gpuaug.Depth: -0.5})
    assert load([depth], pad, backend).unique().tolist() == [-0.5, 10]


@pytest.mark.parametrize("interpolation", [None, "nearest"])
def test_a_palette_file_is_no_depth_map(tmp_path, interpolation):
    PIL.Image.new("RGB", (4, 4), "red").convert("P").save(tmp_path / "a.png")
    with pytest.raises(gpuaug.SampleError, match="one channel"):
        load([gpuaug.Depth(tmp_path / "a.png", interpolation=interpolation)])


def test_a_shrinking_cache_keeps_the_holes_of_nearest_depth(tmp_path):
    PIL.Image.fromarray(np.tile(np.uint16([0, 1000, 1000]), (30, 10))).save(tmp_path / "a.png")
    depth = gpuaug.Depth(tmp_path / "a.png", interpolation="nearest")
    assert load([depth], cache=gpuaug.Cache(ram="1MB", max_side=14)).unique().tolist() == [0, 1000]


@pytest.mark.parametrize("as_file", [False, True])
@pytest.mark.parametrize(("pixels", "step"), [(HOLED, T.Resize((2, 7))), (FLAT, TURN)])
def test_blending_holes_or_the_fill_is_told(backend, tmp_path, pixels, step, as_file):
    np.save(tmp_path / "a.npy", pixels)
    source = tmp_path / "a.npy" if as_file else pixels
    meant = load([gpuaug.Depth(source, interpolation="bilinear")], step, backend)
    with pytest.warns(GpuaugWarning, match='interpolation="nearest"'):
        assert torch.equal(load([gpuaug.Depth(source)], step, backend), meant)
    assert ((meant > 0.1) & (meant < 9.9)).any()


@pytest.mark.parametrize(
    ("pixels", "steps"),
    [
        (FLAT, [T.Resize((5, 11)), T.Pad(2)]),
        (HOLED, [T.RandomHorizontalFlip(1), T.CenterCrop((2, 2))]),
        (HOLED, [T.Pad(3), T.RandomVerticalFlip(1)]),
        (np.tile(HOLED, (2, 1)), [T.RandomRotation((90, 90), interpolation="bilinear")]),
    ],
)
def test_geometry_that_invents_no_distance_is_quiet(pixels, steps):
    found = load([gpuaug.Depth(pixels)], T.Compose(steps)).round(decimals=3)
    assert found.unique().tolist() == [0, 10]
