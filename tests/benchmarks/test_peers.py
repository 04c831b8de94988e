"""Every contender does the same work. They run in this process, on one core, for speed."""

import importlib
import pkgutil

import numpy as np
import PIL.Image
import pytest
import torch

from benchmarks.__main__ import CONTENDERS
from gpuaug.bench import loaders, runner
from gpuaug.bench.workloads import MEAN, STD, Case

GREEN, BLUE = 200, 90


@pytest.fixture(
    params=[
        pytest.param(
            contender,
            id=f"{contender.name}-{contender.device}" + "-cached" * contender.cached,
            marks=[pytest.mark.gpu, pytest.mark.sweep] * (contender.device == "cuda"),
        )
        for contender in CONTENDERS
        if contender.augments
    ]
)
def first_batch(request):
    contender = request.param
    if obstacle := contender.obstacle():
        pytest.skip(obstacle)

    def run(workload, files, batch_size):
        torch.manual_seed(0)
        case = Case(workload, [files], batch_size, 1)
        (batch,) = pkgutil.resolve_name(contender.builder)(case, **contender.options)(1)
        runner.check_batch(batch, case, contender.device)
        return levels(batch[0].cpu()), *(part.cpu() for part in batch[1:])

    return run


def levels(images):
    return 255 * (images * torch.tensor(STD)[:, None, None] + torch.tensor(MEAN)[:, None, None])


def ramp(folder, height, width):
    """Red rises to the right, and the other channels are flat."""
    pixels = np.full((height, width, 3), (0, GREEN, BLUE), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, width)
    PIL.Image.fromarray(pixels).save(folder / "ramp.png", compress_level=1)
    return str(folder / "ramp.png")


def test_eval_is_torchvisions_picture(first_batch, tmp_path):
    path = ramp(tmp_path, 300, 400)
    expected = levels(loaders.torchvision_transform("eval")(loaders.read_rgb(path)))
    # Rounding, and a crop that lies half a pixel aside on a ramp of 0.75 levels a pixel.
    assert (first_batch("eval", [path], 1)[0] - expected).abs().max() < 2.5


def test_photos_are_cropped_rotated_and_flipped(first_batch, tmp_path):
    (images,) = first_batch("photos", [ramp(tmp_path, 240, 320)], 32)
    assert (images[:, 1:, 112, 112] - torch.tensor([GREEN, BLUE])).abs().max() < 1.5
    rise = images[:, 0, 112, 162] - images[:, 0, 112, 62]
    assert rise.min() < 0 < rise.max()
    assert rise.abs().std() > 6  # Rotation alone would give under 5.
    # Angles up to 30 degrees leave a mean of 9.6% empty, which varies by 0.8% between batches.
    assert 0.05 < (images[:, 1] < GREEN / 2).float().mean() < 0.14


def test_street_masks_move_with_their_images(first_batch, tmp_path):
    rows, columns = np.indices((540, 1060)) // 60
    ids = (1 + 2 * ((rows + columns) % 3)).astype(np.uint8)
    files = [str(tmp_path / "image.png"), str(tmp_path / "mask.png")]
    PIL.Image.fromarray(ids * 50).convert("RGB").save(files[0])
    PIL.Image.fromarray(ids).save(files[1])
    images, masks = first_batch("streets", files, 2)
    # They may differ along the squares' edges, at most two pixels in thirty.
    assert ((images[:, 0] / 50).round() == masks).float().mean() > 0.92
    assert masks.unique().tolist() in ([0, 1, 3, 5], [1, 3, 5])
    assert not torch.equal(masks[0], masks[1])


@pytest.mark.parametrize("workload", ["photos", "eval", "streets"])
def test_the_dali_peer_defines_a_gpu_graph(tmp_path, workload):
    pytest.importorskip("nvidia.dali")
    peer = importlib.import_module("benchmarks.peers.dali")
    pipeline = peer.define(Case(workload, [[ramp(tmp_path, 600, 1100)] * 2], 2, 1), "mixed", None)
    pipeline.serialize()
    operators = [op._op for op in pipeline._ops]
    assert "gpu" in {op.device for op in operators}
    assert all(op.device in op.schema.GetSupportedBackends() for op in operators)


def test_the_gpu_form_of_kornia_runs_on_the_cpu(tmp_path):
    peer = importlib.import_module("benchmarks.peers.kornia")
    case = Case("photos", [[ramp(tmp_path, 60, 80)]], 2, 1)
    batches = list(peer.on_decoded_pixels(case, "cpu")(3))
    assert [images.shape for (images,) in batches] == [(2, 3, 224, 224)] * 3
