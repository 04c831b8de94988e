import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tvf

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan.steps.channels import ADJUSTMENTS, CONTRAST, HUE, Jitter, Shuffle
from tests.transforms.pictures import (
    assert_same_distribution,
    drawn_ops,
    load,
    pass_counts,
    picture,
)

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")

# Name, arguments, and the levels by which torchvision's rounding down of uint8 may differ.
FIXED = [
    ("ColorJitter", {"brightness": (0.6, 0.6)}, 1),
    ("ColorJitter", {"brightness": (1.5, 1.5)}, 1),
    ("ColorJitter", {"contrast": (0.4, 0.4)}, 1.6),
    ("ColorJitter", {"contrast": (1.8, 1.8)}, 1),
    ("ColorJitter", {"saturation": (0.3, 0.3)}, 1.7),
    ("ColorJitter", {"saturation": (1.9, 1.9)}, 1),
    ("ColorJitter", {"hue": (-0.2, -0.2)}, 1),
    ("ColorJitter", {"hue": (0.5, 0.5)}, 1),
    ("Grayscale", {}, 1),
    ("Grayscale", {"num_output_channels": 3}, 1),
    ("RandomGrayscale", {"p": 1}, 1),
    ("RGB", {}, 0),
    ("GaussianBlur", {"kernel_size": (9, 3), "sigma": 1.3}, 0.5),
    ("GaussianNoise", {"mean": 0.2, "sigma": 0}, 1),
    ("RandomAdjustSharpness", {"sharpness_factor": 0, "p": 1}, 0.5),
    ("RandomAdjustSharpness", {"sharpness_factor": 2, "p": 1}, 1),
    ("RandomAutocontrast", {"p": 1}, 1),
    ("RandomEqualize", {"p": 1}, 0),
    ("RandomInvert", {"p": 1}, 0),
    ("RandomPosterize", {"bits": 0, "p": 1}, 0),
    ("RandomPosterize", {"bits": 3, "p": 1}, 0),
    ("RandomSolarize", {"threshold": 0.5, "p": 1}, 0),
]


class FixedJitter(T.Transform):
    """Each sample in turn takes the next of `orders`, so that they share one table."""

    def __init__(self, orders):
        self.kinds = np.array([[ADJUSTMENTS.index(name) for name, _ in o] for o in orders])
        self.factors = np.array([[factor for _, factor in order] for order in orders])

    def _extend(self, plan):
        plan.add(Jitter(self.kinds, self.factors))


@pytest.mark.parametrize(("name", "arguments", "levels"), FIXED, ids=lambda value: str(value))
def test_each_step_matches_torchvision(backend, name, arguments, levels):
    ours, theirs = getattr(T, name)(**arguments), getattr(v2, name)(**arguments)
    for channels in (3, 1):
        pixels = [picture(seed, channels) for seed in range(2)]
        expected = torch.stack([theirs(image) for image in pixels]).float()
        assert_close(load(pixels, ours, backend) * 255, expected, atol=levels + 1e-3, rtol=0)
        floats = [image / 255 for image in pixels]
        expected = torch.stack([theirs(image) for image in floats])
        assert_close(load(floats, ours, backend), expected, atol=1e-5, rtol=0)


def test_every_order_of_jitter_matches_torchvision_in_one_batch(backend):
    factors = {"brightness": 1.3, "contrast": 1.4, "saturation": 0.5, "hue": 0.1}
    orders = list(itertools.permutations(factors.items()))
    expected = []
    for order in orders:
        expected.append(picture() / 255)
        for name, factor in order:
            expected[-1] = getattr(tvf, f"adjust_{name}")(expected[-1], factor)
    found = load([picture()] * len(orders), FixedJitter(orders), backend)
    assert_close(found, torch.stack(expected), atol=1e-5, rtol=0)


@pytest.mark.parametrize("threshold", [0, 100, 127.5, 255])
def test_solarize_takes_the_images_units(backend, threshold):
    ramp = torch.arange(256, dtype=torch.uint8).view(1, 16, 16)
    result = load([ramp], T.RandomSolarize(threshold, p=1), backend, dtype=torch.uint8)
    assert torch.equal(result[0], tvf.solarize(ramp, threshold))


def test_sixteen_bits_keep_their_depth(backend):
    deep = np.arange(0, 65536, 16, dtype=np.uint16).reshape(64, 64) + 7
    steps = T.Compose([T.RandomPosterize(5, p=1), T.RandomSolarize(40000, p=1)])
    expected = np.where(deep & 0xF800 >= 40000, ~(deep & 0xF800), deep & 0xF800)
    result = load([gpuaug.Image(deep)], steps, backend)[0, 0] * 65535
    assert np.array_equal(result.round().numpy(), expected)


def test_jpeg_matches_torchvision_exactly(backend):
    result = load([picture()], T.JPEG(20), backend, dtype=torch.uint8)
    assert torch.equal(result[0], tvf.jpeg(picture(), 20))


def test_a_flat_image_survives_resizing_and_autocontrast(backend):
    steps = T.Compose([T.Resize((31, 47)), T.RandomAutocontrast(p=1)])
    result = load([torch.full((3, 40, 52), 0.37)], steps, backend)
    assert_close(result, torch.full_like(result, 0.37))


@pytest.mark.parametrize("after_normalize", [False, True])
def test_erasing_paints_in_the_units_of_its_step(backend, after_normalize):
    value = (-1.0, 0.0, 3.0) if after_normalize else (255, 0, 51)
    steps = [T.Normalize([0.5], [0.25]), T.RandomErasing(p=1, value=value)]
    pixels = picture().clamp_max(250)
    result = load([pixels], T.Compose(steps if after_normalize else steps[::-1]), backend)[0]
    untouched = (pixels / 255 - 0.5) / 0.25
    ys, xs = torch.nonzero((result - untouched).abs().amax(0) > 1e-4).T.tolist()
    paint = torch.tensor(value if after_normalize else (2.0, -2.0, -1.2)).view(3, 1, 1)
    window = min(ys), min(xs), max(ys) - min(ys) + 1, max(xs) - min(xs) + 1
    assert_close(result, tvf.erase(untouched, *window, paint), atol=1e-5, rtol=0)


def test_noise_is_the_same_on_every_backend_and_differs_by_sample(backend):
    flat = [torch.full((3, 64, 64), 0.5)] * 2
    steps = T.Compose([T.GaussianNoise(0.1, 0.2, clip=False), T.RandomErasing(1, value="random")])
    assert_close(load(flat, steps, backend), load(flat, steps), atol=1e-4, rtol=0)
    first, second = load(flat, T.GaussianNoise(0.1, 0.2, clip=False), backend)
    # Four standard errors of 12,288 values.
    assert abs(first.mean() - 0.6) < 0.008
    assert abs((first - second).std() - 0.2 * 2**0.5) < 0.008


def test_unsigned_noise_is_clipped_rather_than_wrapped():
    white = torch.full((3, 16, 16), 255, dtype=torch.uint8)
    result = load([white], T.GaussianNoise(sigma=0.05, clip=False))
    assert 0.7 < result.min() < result.max() == 1


def test_no_step_touches_a_mask_or_depth_map(backend):
    mask, depth = picture(1, 1)[0] % 5, picture(2, 1)[0].float()
    steps = [getattr(T, name)(**arguments) for name, arguments, _ in FIXED]
    steps += [T.JPEG(10), T.RandomErasing(1), T.RandomPhotometricDistort(p=1)]
    steps.append(T.Lambda(torch.zeros_like))
    sample = gpuaug.Image(picture()), gpuaug.Mask(mask), gpuaug.Depth(depth)
    _, masks, depths = load([sample], T.Compose(steps), backend)
    assert torch.equal(masks[0].cpu(), mask.long())
    assert torch.equal(depths[0, 0].cpu(), depth)


@pytest.mark.parametrize("in_range", [True, False])
def test_permutations_move_whole_channels_and_all_occur(backend, in_range):
    pixel = torch.tensor([10, 20, 30], dtype=torch.uint8).view(3, 1, 1).expand(3, 4, 4)
    samples = [pixel if in_range else pixel / 255] * 60
    result = load(samples, T.RandomChannelPermutation(), backend)[:, :, 0, 0] * 255
    assert set(map(tuple, result.round().tolist())) == set(itertools.permutations([10, 20, 30]))


def test_steps_that_no_clamp_can_touch_cost_no_pass():
    def passes(*steps, peak=255):
        return pass_counts(drawn_ops(T.Compose(steps), 1), 1, peak)[0]

    dimmer = T.ColorJitter(brightness=(0.5, 0.9), saturation=(0.1, 0.9))
    assert passes(dimmer, T.RandomInvert(1), T.RandomChannelPermutation(), T.Grayscale()) == 1
    # One pass before the step, and one after it.
    assert passes(T.ColorJitter(brightness=(1.1, 1.2))) == passes(dimmer, peak=0) == 2


def test_colour_after_a_rotation_reaches_the_fill(backend):
    steps = T.Compose([T.RandomRotation((45, 45)), T.RandomInvert(1)])
    assert_close(load([picture()], steps, backend)[0, :, 0, 0], torch.ones(3))


def their_draws(transform, count=1500):
    torch.manual_seed(0)
    return [transform.make_params([picture()]) for _ in range(count)]


def test_color_jitter_draws_as_torchvision_does():
    arguments = 1.4, (0.7, 1.1), 0.3, 0.1
    ((_, ours),) = drawn_ops(T.ColorJitter(*arguments), 1500)
    theirs = their_draws(v2.ColorJitter(*arguments))
    for number, name in enumerate(["brightness", "contrast", "saturation", "hue"]):
        at = _, places = (ours.kinds == number).nonzero()
        assert len(places) == 1500
        assert_same_distribution(ours.factors[at], [p[f"{name}_factor"] for p in theirs])
        assert_same_distribution(places, [p["fn_idx"].tolist().index(number) for p in theirs])


def test_photometric_distortion_draws_as_torchvision_does():
    (rows, jitter), (shuffled_rows, shuffle) = drawn_ops(T.RandomPhotometricDistort(p=0.7), 1500)
    theirs = their_draws(v2.RandomPhotometricDistort(p=0.7))
    for number, name in enumerate(["brightness", "contrast", "saturation", "hue"]):
        ours, takes = np.full(1500, -1.0), jitter.kinds == number
        ours[rows[takes.any(1)]] = jitter.factors[takes]
        assert_same_distribution(ours, [p[f"{name}_factor"] or -1 for p in theirs])
    both = [kinds for kinds in jitter.kinds.tolist() if {HUE, CONTRAST} <= set(kinds)]
    last = [kinds[-1] == HUE for kinds in both]
    assert_same_distribution(last, [p["contrast_before"] for p in theirs])
    assert isinstance(shuffle, Shuffle)
    shuffled = np.isin(np.arange(1500), shuffled_rows)
    assert_same_distribution(shuffled, [p["channel_permutation"] is not None for p in theirs])


def test_erasing_blur_and_jpeg_draw_as_torchvision_does():
    ((_, erase),) = drawn_ops(T.RandomErasing(1), 1500)
    windows = erase.windows
    windows[:, 2:] -= windows[:, :2]
    theirs = their_draws(v2.RandomErasing(1))
    for ours, key in zip(windows.T, "jiwh", strict=True):
        assert_same_distribution(ours, [p[key] for p in theirs])
    ((_, blur),) = drawn_ops(T.GaussianBlur(3), 1500)
    assert_same_distribution(blur.sigmas, [p["sigma"][0] for p in their_draws(v2.GaussianBlur(3))])
    ((_, jpeg),) = drawn_ops(T.JPEG((5, 8)), 1500)
    assert_same_distribution(jpeg.qualities, [p["quality"] for p in their_draws(v2.JPEG((5, 8)))])


@pytest.mark.parametrize(
    ("make", "p"), [(T.RandomGrayscale, 0.1), (T.RandomEqualize, 0.5), (T.RandomErasing, 0.5)]
)
def test_default_probabilities(make, p):
    ((rows, _),) = drawn_ops(make(), 1500)
    assert abs(len(rows) / 1500 - p) < 0.045


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: T.ColorJitter(-1), "brightness"),
        (lambda: T.ColorJitter(contrast=(2, 1)), "contrast"),
        (lambda: T.ColorJitter(hue=0.6), "hue"),
        (lambda: T.Grayscale(2), "num_output_channels"),
        (lambda: T.GaussianBlur(4), "odd"),
        (lambda: T.GaussianBlur(3, 0), "sigma"),
        (lambda: T.GaussianNoise(sigma=-1), "sigma"),
        (lambda: T.JPEG(0), "quality"),
        (lambda: T.JPEG((50, 101)), "quality"),
        (lambda: T.RandomPosterize(9), "bits"),
        (lambda: T.RandomAdjustSharpness(-1), "sharpness_factor"),
        (lambda: T.RandomErasing(scale=(0.5, 2)), "scale"),
        (lambda: T.RandomErasing(value="noise"), "random"),
        (lambda: T.RandomInvert(2), "p must"),
    ],
)
def test_bad_arguments_are_refused_at_construction(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@pytest.mark.parametrize(
    ("pixels", "step", "remedy"),
    [
        (picture(channels=4), T.ColorJitter(0.5), "mode='RGB'"),
        (picture() / 255, T.RandomSolarize(128, p=1), "up to 1 for floats"),
        (picture() / 255, T.JPEG(50), "before ToTensor"),
        (picture(), T.RandomErasing(1, value=(1, 2)), "one for each channel"),
        (picture(), T.RandomErasing(1, value=-1), "after Normalize"),
        (picture(size=(4, 9)), T.GaussianBlur(9), "Resize first"),
    ],
)
def test_an_image_that_a_step_cannot_take_is_named(pixels, step, remedy):
    with pytest.raises(gpuaug.SampleError, match=remedy) as caught:
        load([pixels], step)
    assert caught.value.index == 0
