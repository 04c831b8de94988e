import numpy as np
import pytest
import torch
from torch.nn.functional import grid_sample, pad
from torch.testing import assert_close

from gpuaug.plan import sampling
from gpuaug.plan.rows import objects
from gpuaug.plan.steps.displacement import Displacement


@pytest.mark.parametrize("edge", ["edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("size", [(1, 1), (2, 5), (4, 3)])
def test_edges_continue_a_picture_as_numpy_pads_it(edge, size):
    picture = np.arange(size[0] * size[1]).reshape(size)
    y, x = (torch.arange(-11, n + 11) for n in size)
    found = sampling.pick([torch.from_numpy(picture)[None]], x[None, None], y[None, :, None], edge)
    assert np.array_equal(found[0, 0], np.pad(picture, 11, edge))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_displacing_samples_a_canvas_padded_with_the_fill(interpolation):
    rng = np.random.default_rng(0)
    pixels = torch.from_numpy(rng.random((2, 3, 9, 13), np.float32))
    offsets = rng.uniform(-3, 3, (2, 9, 13, 2)).astype(np.float32)
    found = Displacement(objects(offsets), interpolation, np.full((2, 3), 5.0)).run(pixels)
    points = np.stack(np.meshgrid(np.arange(13), np.arange(9)), axis=2) + offsets + 4.5
    grid = torch.from_numpy(2 * points / (21, 17) - 1).float()
    expected = grid_sample(pad(pixels, (4,) * 4, value=5), grid, interpolation, align_corners=False)
    assert_close(found, expected, atol=1e-4, rtol=0)  # Coordinates are float32.


@pytest.mark.parametrize("edge", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_displacing_continues_the_canvas_as_numpy_pads_it_in_both_forms(interpolation, edge):
    rng = np.random.default_rng(0)
    pixels, offsets = rng.random((2, 9, 13), np.float32), rng.uniform(-6, 6, (9, 13, 2))
    step = Displacement(objects([np.float32(offsets)]), interpolation, np.zeros((1, 1)), edge)
    points = np.stack(np.meshgrid(np.arange(13), np.arange(9)), axis=2) + offsets + 7.5
    padded = torch.from_numpy(np.pad(pixels, ((0, 0), (7, 7), (7, 7)), edge))
    grid = torch.from_numpy(2 * points / (27, 23) - 1).float()
    (expected,) = grid_sample(padded[None], grid[None], interpolation, align_corners=False)
    assert_close(step.in_torch(torch.from_numpy(pixels)[None])[0], expected, atol=1e-4, rtol=0)
    assert_close(torch.from_numpy(step.on_host(pixels, 0)), expected, atol=1e-4, rtol=0)
