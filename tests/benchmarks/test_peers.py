"""Every contender does the same work. They run in this process, on one core, for speed."""

import dataclasses
import importlib
import itertools
import pkgutil

import numpy as np
import PIL.Image
import pytest
import torch

from benchmarks.contenders import CONTENDERS
from benchmarks.peers.torchvision import torchvision_transform
from benchmarks.workloads import case_of
from gpuaug.bench import loaders, runner
from gpuaug.bench.workloads import MEAN, STD

GREEN, BLUE = 200, 90


def for_each_contender(*workloads):
    entries = [
        pytest.param(
            (workload, contender),
            id=f"{workload}-{contender.name}-{contender.device}" + "-cached" * contender.cached,
            marks=[pytest.mark.gpu, pytest.mark.sweep] * (contender.device == "cuda"),
        )
        for workload in workloads
        for contender in CONTENDERS[workload]
        if contender.augments
    ]
    return pytest.mark.parametrize("first_batch", entries, indirect=True)


@pytest.fixture
def first_batch(request):
    workload, contender = request.param
    if obstacle := contender.obstacle():
        pytest.skip(obstacle)

    def run(files, batch_size, **changes):
        torch.manual_seed(0)
        case = dataclasses.replace(case_of(workload, [files], batch_size, 1), **changes)
        (batch,) = pkgutil.resolve_name(contender.builder)(case, **contender.options)(1)
        runner.check_batch(batch, case, contender.device)
        return [levels(part.cpu()) if part.ndim == 4 else part.cpu() for part in batch]

    return run


def levels(images):
    return 255 * (images * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None])


def saved(folder, pixels, suffix="png"):
    path = str(folder / f"picture.{suffix}")
    PIL.Image.fromarray(pixels).save(path, compress_level=1, quality=100, subsampling=0)
    return path


def ramp(folder, height, width, suffix="png"):
    """Red rises to the right, and the other channels are flat."""
    pixels = np.full((height, width, 3), (0, GREEN, BLUE), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, width)
    return saved(folder, pixels, suffix)


@for_each_contender("eval")
def test_eval_is_torchvisions_picture(first_batch, tmp_path):
    path = ramp(tmp_path, 300, 400)
    expected = levels(torchvision_transform("eval")(loaders.read_rgb(path)))
    # Rounding, and a crop that lies half a pixel aside on a ramp of 0.75 levels a pixel.
    assert (first_batch([path], 1)[0] - expected).abs().max() < 2.5


@for_each_contender("photos")
def test_photos_are_cropped_rotated_and_flipped(first_batch, tmp_path):
    (images,) = first_batch([ramp(tmp_path, 240, 320)], 32)
    assert (images[:, 1:, 112, 112] - torch.tensor([GREEN, BLUE])).abs().max() < 1.5
    rise = images[:, 0, 112, 162] - images[:, 0, 112, 62]
    assert rise.min() < 0 < rise.max()
    assert rise.abs().std() > 6  # Rotation alone would give under 5.
    # Angles up to 30 degrees leave a mean of 9.6% empty, which varies by 0.8% between batches.
    assert 0.05 < (images[:, 1] < GREEN / 2).float().mean() < 0.14


@for_each_contender("streets")
def test_street_masks_move_with_their_images(first_batch, tmp_path):
    rows, columns = np.indices((540, 1060)) // 60
    ids = (1 + 2 * ((rows + columns) % 3)).astype(np.uint8)
    files = [str(tmp_path / "image.png"), str(tmp_path / "mask.png")]
    PIL.Image.fromarray(ids * 50).convert("RGB").save(files[0])
    PIL.Image.fromarray(ids).save(files[1])
    images, masks = first_batch(files, 2)
    # They may differ along the squares' edges, at most two pixels in thirty.
    assert ((images[:, 0] / 50).round() == masks).float().mean() > 0.92
    assert masks.unique().tolist() in ([0, 1, 3, 5], [1, 3, 5])
    assert not torch.equal(masks[0], masks[1])


@for_each_contender("small", "small-cached")
def test_small_photos_are_cropped_and_flipped(first_batch, tmp_path):
    (images,) = first_batch([ramp(tmp_path, 192, 192, "jpg")], 64, size=(32, 32))
    # Nothing is left empty. JPEG's rounding moves a few levels.
    assert (images[:, 1:] - torch.tensor([GREEN, BLUE])[:, None, None]).abs().max() < 6
    rise = images[:, 0, 16, -1] - images[:, 0, 16, 0]
    assert 14 < (rise > 0).sum() < 50
    # torchvision's crops of a square span a mean of 0.68 of its width, with a deviation of 0.19.
    assert 0.56 < rise.abs().mean() / 255 < 0.77
    assert rise.abs().std() / 255 > 0.12


@for_each_contender("tiny", "tiny-step")
def test_tiny_images_are_windows_of_the_padded_array(first_batch, tmp_path):
    pixels = np.random.default_rng(0).integers(1, 256, (1, 32, 32, 3), np.uint8)
    np.save(tmp_path / "arrays.npy", pixels)
    (images,) = first_batch([str(tmp_path / "arrays.npy")], 128)
    padded = np.pad(pixels[0].transpose(2, 0, 1), [(0, 0), (4, 4), (4, 4)])
    draws = {
        padded[:, top : top + 32, left : left + 32][..., ::flip].tobytes(): (top, left, flip)
        for top, left, flip in itertools.product(range(9), range(9), (1, -1))
    }
    found = [draws[image.numpy().tobytes()] for image in images.round().byte()]
    assert [len(set(each)) for each in zip(*found, strict=True)] == [9, 9, 2]


@for_each_contender("simclr")
def test_two_views_are_jittered_greyed_and_blurred(first_batch, tmp_path):
    pixels = np.full((64, 64, 3), (150, 90, 60), np.uint8)
    pixels[::2] //= 2  # Stripes, so fine that most blurs flatten them.
    first, second = first_batch([saved(tmp_path, pixels)], 96, size=(64, 64))
    assert not torch.equal(first, second)
    views = torch.cat([first, second])
    colours = views.mean((2, 3))
    is_grey = colours.std(1) < 1
    is_jittered = (colours[~is_grey] - torch.tensor(pixels.mean((0, 1)))).abs().amax(1) > 3
    # Each bound is about four standard deviations from the recipe's share.
    assert 0.08 < is_grey.float().mean() < 0.32
    assert 0.66 < is_jittered.float().mean() < 0.93
    contrast = views[:, :, 8:-8].mean((1, 3)).std(1) / colours.mean(1)
    assert 0.12 < (contrast < 0.05).float().mean() < 0.45


@for_each_contender("randaugment")
def test_a_policy_and_erasing_are_applied(first_batch, tmp_path):
    colour = (150, 200, 90)
    (images,) = first_batch(
        [saved(tmp_path, np.full((40, 40, 3), colour, np.uint8))], 128, size=(32, 32)
    )
    is_black = images.amax(1) < 1
    # Erasing blackens the middle of one picture in seven, and the policy's warps never do.
    assert 0.04 < is_black[:, 16, 16].float().mean() < 0.4
    # Five of the policy's 14 steps warp, so two steps empty a corner of three pictures in five.
    assert 0.4 < is_black[:, ::31, ::31].flatten(1).any(1).float().mean() < 0.78
    is_recoloured = (images[:, :, 16, 16] - torch.tensor(colour)).abs().amax(1) > 3
    assert 0.3 < is_recoloured[~is_black[:, 16, 16]].float().mean() < 0.8


@pytest.mark.parametrize("workload", ["photos", "eval", "streets", "small"])
def test_the_dali_peer_defines_a_gpu_graph(tmp_path, workload):
    pytest.importorskip("nvidia.dali")
    peer = importlib.import_module("benchmarks.peers.dali")
    pipeline = peer.define(
        case_of(workload, [[ramp(tmp_path, 600, 1100)] * 2], 2, 1), "mixed", None
    )
    pipeline.serialize()
    operators = [op._op for op in pipeline._ops]
    assert "gpu" in {op.device for op in operators}
    assert all(op.device in op.schema.GetSupportedBackends() for op in operators)


def test_the_gpu_form_of_kornia_runs_on_the_cpu(tmp_path):
    peer = importlib.import_module("benchmarks.peers.kornia")
    case = case_of("photos", [[ramp(tmp_path, 60, 80)]], 2, 1)
    batches = list(peer.on_decoded_pixels(case, "cpu")(3))
    assert [images.shape for (images,) in batches] == [(2, 3, 224, 224)] * 3
