import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as tvf

from gpuaug.plan.ops import PixelOp, Tonal
from gpuaug.plan.rows import take
from gpuaug.plan.steps.displacement import Displacement
from gpuaug.plan.steps.filters import Blur
from gpuaug.plan.steps.histograms import Clahe
from gpuaug.plan.steps.jpeg import Jpeg
from gpuaug.plan.steps.mixture import Accumulate
from gpuaug.plan.steps.noise import Noise
from gpuaug.plan.steps.tones import Gamma, Quantize
from tests.backends.pixels.examples import EXAMPLES, GROUPS, REPLACED_BY_BIND


def run_pixel_op(pixels, step):
    """On the CPU, a step may overwrite contiguous pixels."""
    return step.run(pixels.clone() if pixels.is_cpu and pixels.is_contiguous() else pixels)


def run_in_torch(pixels, step):
    return step.in_torch(pixels)


every_group = pytest.mark.parametrize("step", GROUPS.values(), ids=GROUPS)
# OpenCV's Lab is in fixed point, so CLAHE has a test of its own.
_EXACT = {name: step for name, step in GROUPS.items() if name != "clahe"}
every_exact_group = pytest.mark.parametrize("step", _EXACT.values(), ids=_EXACT)
both_paths = pytest.mark.parametrize("run", [run_pixel_op, run_in_torch])


def levels(*shape):
    """Uneven enough for equalize and autocontrast to have work to do."""
    values = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    return (values**2 * 200 + 20).to(torch.uint8)


def images(*shape):
    return levels(*shape or (2, 3, 37, 45)) / 255


def test_examples_cover_every_step():
    kinds = *PixelOp.__subclasses__(), *Tonal.__subclasses__()
    ours = {kind for kind in kinds if kind.__module__.startswith("gpuaug.plan.steps.")}
    # test_sampling.py has the one step that moves pixels, and test_torch_path.py the mixture.
    assert {type(op) for op in EXAMPLES} == ours - REPLACED_BY_BIND - {Displacement, Accumulate}


@every_exact_group
@pytest.mark.parametrize("shape", [(2, 3, 37, 45), (2, 3, 8, 8)])
def test_the_cpu_path_equals_the_torch_path(step, shape):
    # The paths order their float32 arithmetic differently, and clamps can stack the gains.
    assert_close(
        run_pixel_op(images(*shape), step), run_in_torch(images(*shape), step), atol=5e-6, rtol=0
    )


@every_exact_group
def test_the_paths_agree_outside_the_unit_range(step):
    pixels = images() * 3 - 1
    assert_close(run_pixel_op(pixels, step), run_in_torch(pixels, step), atol=2e-5, rtol=0)


@every_group
def test_a_row_does_not_depend_on_its_batch(step):
    pixels = images() * 3 - 1
    alone = [run_in_torch(pixels[row : row + 1], take(step, [row])) for row in range(2)]
    assert_close(run_in_torch(pixels, step), torch.cat(alone), atol=1e-6, rtol=0)


@every_group
@both_paths
def test_the_input_is_kept_and_neither_layout_nor_autocast_matters(step, run):
    pixels = images().contiguous(memory_format=torch.channels_last)
    # A backend turns autocast off around the torch path, which test_agreement.py holds it to.
    with torch.autocast("cpu", dtype=torch.bfloat16, enabled=run is run_pixel_op):
        result = run(pixels, step)
    assert_close(result, run(images(), step), atol=1e-6, rtol=0)
    assert result.shape[1] == step.channels_after(3)
    result.zero_()
    assert torch.equal(pixels, images())


@every_group
@both_paths
def test_one_nan_spoils_no_other_image(step, run):
    pixels = images()
    pixels[0, :, 3, 3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert torch.equal(run(pixels, step)[1], run(images(), step)[1])


@pytest.mark.gpu
@every_exact_group
def test_cuda_equals_the_cpu(step):
    result = run_pixel_op(images().cuda(), step).cpu()
    assert_close(result, run_pixel_op(images(), step), atol=1e-4, rtol=0)


@pytest.mark.gpu
@pytest.mark.standin
@every_group
def test_a_step_makes_one_upload_at_most(step, card):
    run_pixel_op(torch.zeros(2, 3, 37, 45, device="cuda"), step)
    assert card.count("upload") <= 1


@both_paths
@pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(48, 64), (37, 45), (17, 8), (10, 23), (1, 1), (9, 4), (2, 5)])
def test_jpeg_gives_libjpegs_pixels_exactly(run, channels, size):
    qualities = [1, 30, 50, 75, 100]
    pixels = levels(len(qualities), channels, *size)
    pixels[:, 0, : size[0] // 2] = 255
    expected = torch.stack([tvf.jpeg(*pair) for pair in zip(pixels, qualities, strict=True)])
    result = run(pixels / 255, Jpeg(np.array(qualities)))
    assert torch.equal((result * 255).round().byte(), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("size", [(96, 120), (96, 125), (61, 120), (2, 3)])
def test_clahe_in_torch_gives_opencvs_pixels(size, device):
    for step in (GROUPS["clahe"], Clahe(np.array([1.0, 4.0]), 8, 8)):
        grey, rgb = (
            (run_in_torch(pixels.to(device), step).cpu() - run_pixel_op(pixels, step)).abs() * 255
            for pixels in (images(2, 1, *size), images(2, 3, *size))
        )
        assert grey.max() < 1.01
        assert grey.mean() < 0.02  # Only ties round another way.
        assert rgb.mean() < 0.5  # OpenCV rounds its result to levels.


@both_paths
@pytest.mark.parametrize("size", [(30, 41), (4, 7), (1, 2)])
@pytest.mark.parametrize("mode", ["mirror", "nearest"])
def test_blur_equals_scipys_even_if_wider_than_the_image(run, size, mode):
    ndimage, pixels = pytest.importorskip("scipy.ndimage"), images(1, 1, *size)
    step = Blur(25, 25, np.array([4.0]), np.array([10]), repeats_edge=mode == "nearest")
    expected = ndimage.gaussian_filter(pixels[0, 0].numpy(), 4.0, mode=mode, radius=10)
    assert_close(run(pixels, step)[0, 0], torch.from_numpy(expected), atol=1e-5, rtol=0)


@both_paths
@pytest.mark.parametrize("gamma", [0.01, 0.45, 1.0, 2.2, 30.0])
def test_gamma_is_the_power_over_all_floats(run, gamma):
    odd = torch.tensor([0, 1, torch.inf, torch.nan])
    pixels = torch.cat([torch.logspace(-30, 30, 2001), torch.linspace(0, 2, 2001), odd])
    result = run(pixels.view(1, 1, 1, -1), Gamma(np.array([gamma]), np.array([0.5]))).flatten()
    expected = (pixels.double() ** gamma).float() / 2
    is_usual = ~((expected > 1e37) & expected.isfinite())  # The very largest may overflow.
    assert_close(result[is_usual], expected[is_usual], rtol=2e-5, atol=1e-30, equal_nan=True)


@both_paths
def test_quantize_is_torchvisions_cast(run):
    pixels = torch.linspace(0, 1, 3001).view(1, 1, 1, -1)
    scaled, plain = (run(pixels, Quantize(255, scale)) for scale in (True, False))
    assert torch.equal((scaled * 255).round().byte(), tvf.to_dtype(pixels, torch.uint8, scale=True))
    assert torch.equal((plain * 255).round().byte(), (pixels.double() * 255 + 1e-4).byte())


@both_paths
def test_noise_is_normal_and_independent_across_pixels_and_seeds(run):
    count = 3 * 256 * 256
    noise = run(torch.zeros(2, 3, 256, 256), Noise(np.array([5, 6]), 0, 1, False))
    first, second = noise.flatten(1).double()
    # Kolmogorov and Smirnov's bound at 0.1%, and four standard errors of a correlation.
    expected = (torch.arange(count) + 0.5) / count
    assert (torch.special.ndtr(first.sort().values) - expected).abs().max() < 1.95 / count**0.5
    for other in (second, second.roll(1), *(first.roll(lag) for lag in (1, 2, 256, 256 * 256))):
        assert abs((first * other).mean()) < 4 / count**0.5
