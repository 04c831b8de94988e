"""A fused plan against the same steps computed one at a time."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from torchvision.transforms.v2 import functional as tvf

import gpuaug
from gpuaug import transforms as T
from gpuaug.plan.passes import COPY, TRIANGLE
from gpuaug.samples.jobs import Results
from tests.loading import blocks, levels, load, noise, waves

SIDES = st.tuples(st.integers(48, 130), st.integers(48, 130))
FILLS = st.sampled_from([0, 255, (10, 200, 90)])
MODES = st.sampled_from(["constant", "constant", "edge", "reflect", "symmetric"])
STEPS = st.one_of(
    st.builds(T.Resize, SIDES),
    st.builds(T.RandomResizedCrop, SIDES, st.just((0.4, 1.0))),
    st.builds(T.RandomCrop, SIDES, pad_if_needed=st.just(True), fill=FILLS),
    st.builds(T.Pad, st.integers(0, 20), FILLS, MODES),
    st.builds(T.RandomRotation, st.just(180), expand=st.booleans(), fill=FILLS, padding_mode=MODES),
    st.builds(T.RandomRotation, st.just((90, 90)), expand=st.booleans()),
    st.builds(T.RandomZoom, st.just((0.6, 1.7)), fill=FILLS, padding_mode=MODES),
    st.builds(T.RandomAffine, st.just(20), st.just((0.2, 0.2)), st.just((0.7, 1.3)), st.just(10)),
    st.builds(T.RandomPerspective, st.just(0.3), st.just(1), fill=FILLS),
    st.builds(T.Letterbox, SIDES, FILLS),
    st.sampled_from([T.RandomHorizontalFlip(1), T.RandomVerticalFlip(1)]),
)


def far_from_edges(labels, reach=3):
    planes = torch.from_numpy(np.asarray(labels, np.float32))[None]
    pool = torch.nn.MaxPool2d(2 * reach + 1, 1, reach)
    return (pool(planes) == -pool(-planes))[0].numpy()


@settings(max_examples=300)
@given(st.lists(STEPS, min_size=2, max_size=4), st.integers(0, 1000))
def test_fusion_changes_only_rounding_and_blur(steps, seed):
    fused = stepwise = gpuaug.Image(waves(90, 120)), gpuaug.Mask(blocks(90, 120, 30), fill=255)
    for position, step in enumerate(steps):
        torch.manual_seed(seed + position)
        fused = step(*fused)
        torch.manual_seed(seed + position)
        image, mask = map(np.asarray, step(*stepwise))
        stepwise = gpuaug.Image(image), gpuaug.Mask(mask, fill=255)
    difference = np.asarray(fused[0]).astype(float) - image
    # Blur only moves light to a pixel's neighbours, so a local average cancels it. A shift, a
    # leak or a wrong fill is not cancelled. What remains is rounding at up to four steps.
    assert np.abs(gaussian_filter(difference, (2, 2, 0))).mean() < 1.5
    assert np.median(np.abs(difference)) <= 1
    labels = np.asarray(fused[1])
    inner = far_from_edges(mask) & far_from_edges(labels)
    assert (labels == mask)[inner].all()
    assert (labels == mask).mean() > 0.9
    assert set(np.unique(labels)) <= {*np.unique(blocks(90, 120, 30)), 255}


def passes(transform, size=(300, 400)):
    track = transform(gpuaug.Image(np.zeros((*size, 3), np.uint8)))._track()
    return track.leaf._job(track, torch.float32, Results(1)).programs.passes[0]


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomResizedCrop(224), T.RandomRotation(30)],
        [T.RandomRotation(10), T.RandomZoom((0.5, 2)), T.RandomCrop((128, 256))],
        [T.ToTensor(), T.Pad(4), T.Normalize([0], [2]), T.RandomPerspective(p=1), T.Resize(99)],
        [T.Resize(256), T.RandomResizedCrop(224, (0.1, 0.2))],
    ],
)
def test_usual_recipes_are_one_pass(steps):
    transform = T.Compose([*steps, T.RandomHorizontalFlip(), T.Normalize([0.5], [0.5])])
    torch.manual_seed(0)
    assert {len(passes(transform)) for _ in range(30)} == {1}


def test_crop_scale_and_flip_are_one_resize_with_no_warp():
    step = passes(T.Compose([T.Resize(256), T.RandomCrop(224), T.RandomHorizontalFlip(1)]))
    assert len(step) == 1
    assert (step.filter[0], step.sampling[0], step.border_count[0]) == (TRIANGLE, COPY, 0)


@pytest.mark.parametrize(
    "steps",
    [
        [T.CenterCrop(10), T.Resize(90)],
        [T.RandomZoom((3, 3))],
        [T.RandomRotation((0, 0)), T.Resize(90)],
        [T.Pad((0, 5), 255), T.Resize(90)],
    ],
)
def test_enlarging_leaves_no_dark_rim(backend, steps):
    assert levels(np.full((20, 20, 3), 255, np.uint8), T.Compose(steps), backend).min() > 254.9


@pytest.mark.parametrize(
    "later", [T.RandomRotation((30, 30)), T.Resize(9), T.Resize(70), T.Pad(5), T.RandomZoom(0.4)]
)
def test_cropped_pixels_never_come_back(backend, later):
    pixels = np.full((48, 64, 3), 255, np.uint8)
    pixels[12:36, 16:48] = 0
    sample = gpuaug.Image(pixels), gpuaug.Mask(pixels[..., 0])
    images, masks = load([sample], T.Compose([T.CenterCrop((24, 32)), later]), backend)
    assert images.max() == masks.max() == 0


def test_corners_that_a_rotation_cut_off_stay_lost(backend):
    there_and_back = T.Compose([T.RandomRotation((45, 45)), T.RandomRotation((-45, -45))])
    found = levels(np.full((40, 40, 3), 255, np.uint8), there_and_back, backend)
    assert found[:, :4, :4].max() == 0
    assert found[:, 10:30, 10:30].min() > 254.9


def test_detail_that_a_shrink_removed_stays_lost(backend):
    pixels = noise(64, 64)
    expected = tvf.resize(tvf.resize(pixels, [16]), [64])
    found = levels(pixels, T.Compose([T.Resize(16), T.Resize(64)]), backend)
    assert (found - expected).abs().mean() < 1


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomRotation((30, 30)), T.Resize(32)],
        [T.RandomAffine((30, 30), scale=(0.25, 0.25))],
        [T.RandomRotation((45, 45)), T.Resize((128, 16))],
        [T.RandomZoom(0.25, padding_mode="reflect")],
    ],
)
def test_a_warp_that_shrinks_is_prefiltered(backend, steps):
    found = levels(noise(128, 128), T.Compose(steps), backend)
    height, width = found.shape[1:]
    centre = found[:, height // 2 - 6 : height // 2 + 6, width // 2 - 3 : width // 2 + 3]
    # Bilinear samples of this noise have a deviation of about 49.
    assert centre.std() < 22


def test_backends_agree_on_real_scenes(backend, shared_data):
    images = sorted((shared_data / "segmentation").glob("images/train/*.png"))[:6]
    masks = [str(path).replace("/images/", "/masks/") for path in images]
    images += sorted((shared_data / "segmentation").glob("voc/JPEGImages/*"))
    masks += sorted((shared_data / "segmentation").glob("voc/SegmentationClass/*"))
    samples = [
        (gpuaug.Image(a), gpuaug.Mask(b, fill=255)) for a, b in zip(images, masks, strict=True)
    ]
    for steps in (
        [T.RandomResizedCrop(64), T.RandomRotation(30)],
        [T.RandomRotation(10), T.RandomZoom((0.5, 2)), T.RandomCrop(200)],
    ):
        expected, found = (load(samples, T.Compose(steps), b) for b in (None, backend))
        assert (found[0] - expected[0]).abs().mean((1, 2, 3)).max() < 2 / 255
        assert (found[1] == expected[1]).float().mean((1, 2)).min() >= 0.995
