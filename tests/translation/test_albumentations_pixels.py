"""Each step on pixels' values against Albumentations itself."""

import numpy as np
import pytest
import torch

import gpuaug
from gpuaug.plan.ops import PixelOp
from gpuaug.samples.tracks import Plan
from gpuaug.translation.albumentations import pixels
from gpuaug.translation.libraries import translate
from tests.loading import blocks, load
from tests.transforms.pictures import assert_same_distribution, drawn_ops, pass_counts, picture

A = pytest.importorskip("albumentations")
pytestmark = pytest.mark.filterwarnings(
    "ignore:HueSaturationValue. hue", "ignore:The image is already", "ignore:Got processor"
)

SEED = 5


def just(**values):
    return {name: (value, value) for name, value in values.items()}


BY_MEAN, SAFE = {"brightness_by_max": False}, {"ensure_safe_range": True}
OVERLAPPING = {"num_holes_range": (4, 9), "hole_width_range": (0.3, 0.6)}
FIXED = [
    ("RandomBrightnessContrast", just(brightness_limit=0.15, contrast_limit=0.3)),
    ("RandomBrightnessContrast", just(brightness_limit=0.1, contrast_limit=-0.3)),
    ("RandomBrightnessContrast", just(brightness_limit=-0.3, contrast_limit=0.2) | BY_MEAN),
    ("RandomBrightnessContrast", just(brightness_limit=0.2, contrast_limit=0.3) | SAFE),
    ("RandomBrightnessContrast", just(brightness_limit=-0.2, contrast_limit=0.3) | SAFE),
    ("HueSaturationValue", just(hue_shift_limit=17.9, sat_shift_limit=28.7, val_shift_limit=-19.9)),
    ("HueSaturationValue", just(hue_shift_limit=-60.1, sat_shift_limit=-30, val_shift_limit=45)),
    ("ColorJitter", just(brightness=1.3, contrast=1, saturation=1, hue=0)),
    ("ColorJitter", just(brightness=1, contrast=1.4, saturation=1, hue=0)),
    ("ColorJitter", just(brightness=1, contrast=1, saturation=1.7, hue=0)),
    ("ColorJitter", just(brightness=1, contrast=1, saturation=1, hue=-0.101)),
    ("ColorJitter", just(brightness=0.9, contrast=0.8, saturation=0.7, hue=0)),
    ("RGBShift", just(r_shift_limit=19.9, g_shift_limit=-14.5, b_shift_limit=0.2)),
    ("RandomGamma", just(gamma_limit=60)),
    ("RandomGamma", just(gamma_limit=150)),
    ("CLAHE", just(clip_limit=4)),
    ("CLAHE", just(clip_limit=2) | {"tile_grid_size": (3, 5)}),
    ("Sharpen", {}),
    ("Emboss", {}),
    ("Blur", just(blur_limit=7)),
    ("GaussianBlur", just(sigma_limit=2.9)),
    ("GaussianBlur", just(sigma_limit=3, blur_limit=5)),
    ("MotionBlur", just(blur_limit=15)),
    ("MotionBlur", {"allow_shifted": False}),
    ("MedianBlur", just(blur_limit=3)),
    ("MedianBlur", just(blur_limit=7)),
    ("GaussNoise", just(std_range=0, mean_range=0.11)),
    ("ImageCompression", just(quality_range=12)),
    ("CoarseDropout", just(num_holes_range=20) | {"fill_mask": 255}),
    ("CoarseDropout", {"hole_height_range": (9, 40), "hole_width_range": (9, 40), "fill": 1}),
    ("Erasing", {"fill_mask": 0}),
    ("GridDropout", {"fill_mask": 9}),
    ("XYMasking", {"num_masks_x": (1, 3), "mask_x_length": (5, 20), "fill_mask": 9}),
    ("ToGray", {}),
    ("ToGray", {"num_output_channels": 1, "method": "average"}),
    ("ToRGB", {}),
    ("InvertImg", {}),
    ("Equalize", {}),
    ("Solarize", just(threshold_range=0.4)),
    ("Posterize", {"num_bits": (3, 3)}),
]  # fmt: skip
DRAWN = [
    ("RandomBrightnessContrast", {"contrast_limit": 0.5}),
    ("HueSaturationValue", {"hue_shift_limit": 40, "sat_shift_limit": 80}),
    ("ColorJitter", {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2}),
    ("RGBShift", {"r_shift_limit": 50, "b_shift_limit": (0, 40)}),
    ("RandomGamma", {"gamma_limit": (50, 200)}),
    ("CLAHE", {"tile_grid_size": (1, 1)}),
    ("Sharpen", {}),
    ("Blur", {"blur_limit": (3, 9)}),
    ("GaussianBlur", {}),
    ("GaussianBlur", {"blur_limit": (3, 7), "sigma_limit": (2, 5)}),
    ("MotionBlur", {}),
    ("MedianBlur", {"blur_limit": (3, 9)}),
    ("GaussNoise", {}),
    ("GaussNoise", {"std_range": (0.05, 0.2), "mean_range": (-0.1, 0.2), "per_channel": False}),
    ("ImageCompression", {"quality_range": (1, 6)}),
    ("CoarseDropout", {"num_holes_range": (1, 6), "fill": (255, 0, 90)}),
    ("CoarseDropout", OVERLAPPING | {"fill": "random"}),
    ("CoarseDropout", OVERLAPPING | {"fill": "random_uniform"}),
    ("Solarize", {"threshold_range": (0.2, 0.8)}),
    ("Posterize", {"num_bits": (1, 4)}),
    ("ChannelShuffle", {}),
]  # fmt: skip


def each_of(cases):
    return pytest.mark.parametrize(("name", "options"), cases, ids=[name for name, _ in cases])


@pytest.fixture(scope="module")
def photos():
    """As uint8 and as floats, in RGB and in grey. One has a black margin, as padding leaves."""
    data = pytest.importorskip("skimage.data")
    portrait = data.astronaut()[:250:2, 80:400:2].copy()
    colours = [portrait, np.pad(data.chelsea()[:250:2, 50:330:2], ((0, 0), (20, 0), (0, 0)))]
    whole = [*colours, portrait[..., 1].copy()]
    return [*whole, *((photo / 255).astype(np.float32) for photo in whole)]


@pytest.fixture
def _one_seed(monkeypatch):
    """For the steps that draw by the library's code."""
    monkeypatch.setattr(Plan, "seeds", lambda plan: np.full(len(plan), SEED))


def by_the_library(step, **data):
    step.set_random_seed(SEED)
    return step(force_apply=True, **data)


def in_levels(image):
    return np.atleast_3d(image).transpose(2, 0, 1) * (1.0 if image.dtype == np.uint8 else 255.0)


def assert_as_the_library(step, photos, backend=None):
    mask = blocks(*photos[0].shape[:2])
    samples = [(gpuaug.Image(photo, mode=None), gpuaug.Mask(mask)) for photo in photos]
    for photo, sample in zip(photos, samples, strict=True):
        (image,), (labels,) = load([sample], translate(step, strict=True), backend)
        expected = by_the_library(step, image=photo.copy(), mask=mask)
        assert image.shape == in_levels(expected["image"]).shape
        assert abs(image.numpy() * 255 - in_levels(expected["image"])).mean() < 1.25
        assert np.array_equal(labels, expected["mask"])


@each_of(FIXED)
@pytest.mark.usefixtures("_one_seed")
def test_pixels_and_masks_are_the_librarys(name, options, photos):
    assert_as_the_library(getattr(A, name)(**options, p=1), photos)


@each_of(FIXED)
@pytest.mark.usefixtures("_one_seed")
def test_they_are_in_torch_too(name, options, photos, monkeypatch):
    monkeypatch.setattr(PixelOp, "run", lambda step, pixels: step.in_torch(pixels))
    assert_as_the_library(getattr(A, name)(**options, p=1), photos[1:3], {"backend": "kornia"})


def summaries(images):
    """What tells one draw from another, in (N, C, H, W) levels."""
    steps = abs(np.diff(images, axis=3)), abs(np.diff(images, axis=2)), abs(np.diff(images, axis=1))
    spots = images[:, 0, 20, 20], images[:, 2, 5, 40], images.std((1, 2, 3))
    return *images.mean((2, 3)).T, *(4 * each.mean((1, 2, 3)) for each in steps), *spots


@each_of(DRAWN)
def test_draws_are_distributed_as_the_librarys(name, options):
    count, image = 500, picture().permute(1, 2, 0).contiguous().numpy()
    step = getattr(A, name)(**options, p=1)
    ours = load([gpuaug.Image(image)] * count, translate(step, strict=True), dtype=torch.uint8)
    step.set_random_seed(SEED)
    theirs = np.stack([in_levels(step(image=image.copy())["image"]) for _ in range(count)])
    # The library rounds down where gpuaug rounds, which would part values that many draws share.
    dither = np.random.default_rng(0).uniform(-4, 4, count)
    for pair in zip(summaries(ours.double().numpy()), summaries(theirs), strict=True):
        assert_same_distribution(*(values + dither for values in pair))


def test_every_step_has_a_case():
    assert {name for name, _ in FIXED + DRAWN} | {"ToFloat", "FromFloat"} == set(pixels.STEPS)


@pytest.mark.parametrize("per_channel", [True, False])
def test_faint_noise_loses_its_fractions_as_in_the_library(per_channel):
    step = A.GaussNoise((0.008, 0.008), per_channel=per_channel, p=1)
    grey = np.full((80, 80, 3), 100, np.uint8)
    ours = load([gpuaug.Image(grey)], step, dtype=torch.uint8)[0].numpy()
    assert_same_distribution(
        ours[0].ravel(), by_the_library(step, image=grey)["image"][..., 0].ravel()
    )
    assert (ours[0] == ours[1]).all() != per_channel


@pytest.mark.parametrize("name", ["GaussianBlur", "Solarize", "RandomBrightnessContrast"])
def test_floats_beyond_white_are_clamped_as_in_the_library(name, photos):
    options = next(options for case, options in FIXED if case == name)
    assert_as_the_library(getattr(A, name)(**options, p=1), [photos[3] * 3 - 1])


@pytest.mark.parametrize(
    ("dtype", "steps"),
    [
        (np.uint8, lambda: [A.ToFloat()]),
        (np.int16, lambda: [A.ToFloat(1000)]),
        (np.uint16, lambda: [A.ToFloat(4095)]),
        (np.float32, lambda: [A.ToFloat(255)]),
        (np.uint8, lambda: [A.ToFloat(), A.FromFloat("uint8"), A.Normalize()]),
        (np.uint8, lambda: [A.ToFloat(), A.FromFloat("uint16", 1000), A.ToFloat(1000)]),
    ],
)
def test_changes_of_type(dtype, steps, photos):
    image, pipeline = photos[0].astype(dtype), A.Compose(steps())
    ours = load([gpuaug.Image(image, mode=None)], translate(pipeline, strict=True))[0]
    assert np.allclose(ours.permute(1, 2, 0), pipeline(image=image)["image"], atol=1e-5)


def test_holes_cut_boxes_and_hide_points_as_in_the_library(monkeypatch, photos):
    holes = np.array([(0, 0, 60, 70), (100, 90, 160, 125)])
    drawn = {"holes": holes, "seed": 0}
    monkeypatch.setattr(A.CoarseDropout, "get_params_dependent_on_data", lambda *_, **__: drawn)
    pipeline = A.Compose(
        [A.CoarseDropout(p=1)],
        bbox_params=A.BboxParams("pascal_voc", label_fields=["labels"], min_visibility=0.3),
        keypoint_params=A.KeypointParams("xy"),
    )
    boxes = [
        (5, 5, 40, 40),
        (30, 10, 110, 60),
        (90, 80, 160, 125),
        (10, 10, 66, 60),
        (70, 5, 90, 25),
    ]
    data = {"bboxes": boxes, "labels": [1, 2, 3, 4, 5], "keypoints": [(10, 10), (80, 80)]}
    theirs = pipeline(image=photos[0], **data)
    ours = translate(pipeline, strict=True)(image=gpuaug.Image(photos[0]), **data)
    assert 0 < len(theirs["bboxes"]) < len(boxes)
    for name in data:
        assert np.array_equal(ours[name], theirs[name])


def test_the_other_steps_leave_boxes_and_points_alone(photos):
    steps = [getattr(A, name)(p=1) for name in dict(FIXED)]
    pipeline = A.Compose(
        [step for step in steps if isinstance(step, A.ImageOnlyTransform)],
        bbox_params=A.BboxParams("pascal_voc"),
        keypoint_params=A.KeypointParams("xy"),
    )
    data = {"bboxes": [(5, 5, 40, 40, 1)], "keypoints": [(10, 10)]}
    ours = translate(pipeline, strict=True)(image=gpuaug.Image(photos[0]), **data)
    for name, given in data.items():
        assert np.allclose(ours[name], given)


def test_a_change_that_cannot_clip_costs_no_pass():
    mild = A.RandomBrightnessContrast((0, 0.1), (-0.3, -0.1), p=1)
    assert set(pass_counts(drawn_ops(translate(mild), 8), 8)) == {1}
    assert set(pass_counts(drawn_ops(translate(A.GaussianBlur(p=1)), 8), 8)) == {2}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("RandomBrightnessContrast", {"ensure_safe_range": True, "brightness_by_max": False}),
        ("Sharpen", {"method": "gaussian"}),
        ("GaussNoise", {"noise_scale_factor": 0.5}),
        ("ImageCompression", {"compression_type": "webp"}),
        ("CoarseDropout", {"fill": "inpaint_ns"}),
        ("ToGray", {"method": "pca"}),
        ("Equalize", {"mask": np.ones((4, 4), np.uint8)}),
        ("Posterize", {"num_bits": [(3, 5), (4, 6), (5, 7)]}),
    ],
)
def test_an_option_with_no_native_form_is_named(name, options):
    with pytest.raises(ValueError, match=f"{name}.*{next(iter(options))}"):
        translate(getattr(A, name)(**options), strict=True)


@pytest.mark.gpu
def test_a_pipeline_on_the_card_gives_the_cpus_batch(photos):
    steps = [
        A.RandomBrightnessContrast(p=1), A.HueSaturationValue(p=1), A.RandomGamma(), A.RGBShift(),
        A.OneOf([A.MotionBlur(), A.MedianBlur(), A.CLAHE(tile_grid_size=(2, 2))], p=1),
        A.CoarseDropout(fill_mask=255, p=1),
    ]  # fmt: skip
    samples = [(gpuaug.Image(photos[0][:16, :32]), gpuaug.Mask(blocks(16, 32)))] * 4
    images, masks = load(samples, A.Compose(steps), {"backend": "kornia", "device": "cuda"})
    expected = load(samples, A.Compose(steps))
    assert (images - expected[0]).abs().mean() < 0.5 / 255
    assert torch.equal(masks, expected[1])
    assert (masks == 255).any()
