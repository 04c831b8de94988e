"""timm's pipelines against timm itself."""

import functools
import random
import re
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import skimage.data
import torch
from timm.data import auto_augment, create_transform, transforms
from timm.data.random_erasing import RandomErasing
from torchvision.transforms.functional import pil_to_tensor

import gpuaug
from gpuaug.translation import timm as table
from gpuaug.translation import transformers as processors
from tests.loading import load, waves
from tests.migration.distributions import assert_alike
from tests.transforms.pictures import assert_same_distribution, drawn_ops, pass_counts

pytestmark = pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")

STD = torch.tensor([0.229, 0.224, 0.225])[:, None, None]
RECIPE = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "bicubic", "re_prob": 0.25}
DRAWS = 500


@functools.cache
def photos():
    """Real ones, which come with scikit-image."""
    astronaut, cat = map(PIL.Image.fromarray, (skimage.data.astronaut(), skimage.data.chelsea()))
    return astronaut.crop((60, 0, 440, 500)).reduce(2), cat.reduce(2)


def ours(pipeline, images, backend=None):
    return load(list(map(gpuaug.Image, images)), gpuaug.translate(pipeline, strict=True), backend)


def theirs(pipeline, images):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    results = [pipeline(image) for image in images]
    results = [pil_to_tensor(x) if isinstance(x, PIL.Image.Image) else x for x in results]
    return torch.stack([x / 255 if x.dtype == torch.uint8 else x for x in results])


def distances(found, expected):
    """The mean difference in levels, between each of one batch and each of another."""
    return torch.cdist(found.flatten(1), expected.flatten(1), p=1) * 255 / found[0].numel()


def always(name, magnitude, **options):
    options = {"translate_const": 47, "img_mean": (124, 116, 104), "magnitude_max": 30, **options}
    return auto_augment.RandAugment([auto_augment.AugmentOp(name, 1, magnitude, options)], 1)


@pytest.mark.parametrize("name", sorted(set(auto_augment.NAME_TO_OP) - {"GaussianBlurRand"}))
def test_each_op_at_fixed_magnitudes(name):
    """The direction is still drawn, so each result is one of timm's two, and both occur."""
    for photo, magnitude, interpolation in zip(
        photos() * 2, (0, 3, 9, 14), (3, 2, 3, 2), strict=True
    ):
        step = always(name, magnitude, interpolation=PIL.Image.Resampling(interpolation))
        apart = distances(ours(step, [photo] * 6), theirs(step, [photo] * 4))
        assert max(apart.amin(0).max(), apart.amin(1).max()) < 2, magnitude


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"interpolation": "bicubic", "crop_pct": 0.95},
        {"interpolation": "lanczos", "crop_mode": "squash"},
        {"crop_mode": "border", "crop_pct": 1.0},
        {"input_size": (3, 80, 112), "crop_border_pixels": 7},
        {"is_training": True, "no_aug": True, "interpolation": "random"},
        {"use_prefetcher": True},
        {"normalize": False},
        # With these, nothing is left to draw.
        {"is_training": True, "scale": (4, 4), "hflip": 1, "vflip": 1, "color_jitter": None},
        {"is_training": True, "train_crop_mode": "rkrc", "scale": (1, 1), "ratio": (1, 1)},
    ],
    ids=str,
)
def test_pipelines_with_nothing_to_draw(options):
    pipeline = create_transform(**{"input_size": 97, "hflip": 0, "color_jitter": None, **options})
    scale = 1 if {"use_prefetcher", "normalize"} & set(options) else STD
    found, expected = ours(pipeline, photos()) * scale, theirs(pipeline, photos()) * scale
    assert found.shape == expected.shape
    assert distances(found, expected).diag().max() < 1


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge", "symmetric"])
def test_one_side_is_padded_while_the_other_is_cropped(mode):
    step = transforms.CenterCropOrPad((201, 201), fill=(9, 99, 199), padding_mode=mode)
    torch.testing.assert_close(ours(step, photos()), theirs(step, photos()))


def test_conversions_keep_timms_units():
    levels = ours(transforms.ToTensor(), photos()[:1])
    torch.testing.assert_close(levels, theirs(transforms.ToTensor(), photos()[:1]))
    as_bytes = load([gpuaug.Image(photos()[0])], transforms.ToNumpy(), dtype=torch.uint8)
    assert np.array_equal(as_bytes[0], transforms.ToNumpy()(photos()[0]))


def training(**options):
    return create_transform(32, is_training=True, **{"color_jitter": None, **options})


def policy(config):
    return training(auto_augment=config, interpolation="random").transforms[2]


RANDOM = {
    "the recipe": lambda: training(**RECIPE, re_mode="pixel"),
    "jitter": lambda: training(color_jitter=0.4, vflip=0.3, grayscale_prob=0.2),
    "rkrc": lambda: training(train_crop_mode="rkrc", scale=(0.7, 2.0), ratio=(0.6, 1.5)),
    "rkrr": lambda: training(train_crop_mode="rkrr", scale=(0.7, 2.0), interpolation="random"),
    "pad": lambda: transforms.RandomPad((50, 60), fill=255),
    "blur": lambda: always("GaussianBlurRand", 8),
    "deviation": lambda: always("Brightness", 5, magnitude_std=2, magnitude_max=7),
    "uniform": lambda: always("Color", 8, magnitude_std=float("inf")),
    **{
        config: functools.partial(policy, config)
        for config in (
            "rand-m7-n3-p0.8", "rand-m14-mmax20-mstd3-inc1", "rand-m9-n3-p1-t3a",
            "rand-m8-n4-p1-t3aw", "original-mstd0.5", "v0r", "3a", "augmix-m5-w3",
            "augmix-m7-w2-d2-b1-a2", "rand-m9-tweights",
        )
    },
}  # fmt: skip


def measures(batch, usual):
    yield batch.mean((1, 2, 3))
    yield batch.std((1, 2, 3))
    yield (batch[:, 0] - batch[:, 2]).abs().mean((1, 2))
    yield batch[:, 0, :12].mean((1, 2)) - batch[:, 2, :, :12].mean((1, 2))
    yield (batch - usual).abs().mean((1, 2, 3))
    yield batch.diff().abs().mean((1, 2, 3))


def assert_same_kind(found, expected):
    """Pillow rounds down at each step, which takes up to a level from a chain of them."""
    for pair in zip(*(measures(x, expected.mean(0)) for x in (found, expected)), strict=True):
        assert_alike(*(each.numpy() for each in pair), slack=1 / 255)


@pytest.mark.parametrize("name", RANDOM)
def test_draws_have_timms_distribution(name):
    step, images = RANDOM[name](), [photos()[1].resize((48, 40))] * DRAWS
    found, expected = ours(step, images), theirs(step, images)
    scale = STD if expected.min() < 0 else 1
    assert_same_kind(found * scale, expected * scale)


def test_weighted_ops_are_not_drawn_twice():
    ops = [auto_augment.AugmentOp(name, 1) for name in ("Invert", "AutoContrast")]
    step, images = auto_augment.RandAugment(ops, 2, np.array([0.9, 0.1])), [photos()[1]] * 8
    assert distances(ours(step, images), theirs(step, images[:1])).max() < 1


@pytest.mark.parametrize("step", [policy("rand-n1-p1"), training(interpolation="random")], ids=type)
def test_random_interpolation_takes_both(step):
    ops = drawn_ops(gpuaug.translate(step), 600)
    counts = {"bilinear": 0, "bicubic": 0}
    for rows, op in ops:
        if getattr(op, "interpolation", None) in counts:
            counts[op.interpolation] += len(rows)
    assert counts["bilinear"] / sum(counts.values()) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(("mode", "count"), [("const", 1), ("rand", 1), ("pixel", 3)])
def test_erasing(mode, count):
    step = RandomErasing(0.7, mode=mode, max_count=count, device="cpu")
    found = ours(step, [torch.full((3, 30, 40), 9.0)] * DRAWS)
    expected = theirs(step, torch.full((DRAWS, 3, 30, 40), 9.0))
    assert_same_kind(found, expected)
    assert_same_kind((found == 9).float(), (expected == 9).float())
    assert_same_distribution(*([len(x.unique()) for x in batch] for batch in (found, expected)))


def test_every_backend_gives_one_result(backend):
    options = {"interpolation": "random", "re_mode": "rand", "re_prob": 0.5}
    names = ["SolarizeAdd", "GaussianBlur", "TranslateXRel", "Rotate", "ColorIncreasing"]
    pipeline = training(**options, auto_augment="rand-m9-n2-p1")
    pipeline.transforms[2].ops = auto_augment.rand_augment_ops(5, 1, transforms=names)
    images = [waves(60, 80)] * 8
    found, expected = ours(pipeline, images, backend), ours(pipeline, images)
    assert distances(found * STD, expected * STD).diag().max() < 0.5


def test_the_recipe_takes_few_passes():
    counts = pass_counts(drawn_ops(gpuaug.translate(training(**RECIPE)), DRAWS), DRAWS)
    assert counts.mean() < 2


def test_calling_it_on_a_leaf_gives_what_the_loader_does():
    pipeline = create_transform(64)
    leaves = [gpuaug.translate(pipeline)(gpuaug.Image(photo)) for photo in photos()]
    torch.testing.assert_close(load(leaves), ours(pipeline, photos()))


def test_what_has_no_native_form_is_named_and_runs_as_it_is():
    pipeline = create_transform(64, crop_mode="border", interpolation="hamming")
    with pytest.raises(ValueError, match="ResizeKeepRatio cannot be translated"):
        gpuaug.translate(pipeline, strict=True)
    with pytest.warns(gpuaug.GpuaugWarning, match="ResizeKeepRatio"):
        found = load(list(map(gpuaug.Image, photos())), pipeline)
    torch.testing.assert_close(found, theirs(pipeline, photos()))


def test_the_manual_lists_what_is_translated():
    page = (Path(__file__).parents[2] / "docs" / "migrate-timm.md").read_text()
    rows = dict(re.findall(r"^\| (.+?) \| (.+) \|$", page, re.MULTILINE))
    listed = {title: set(re.findall(r"`(\w+)`", names)) for title, names in rows.items()}
    assert listed["timm's steps"] == set(table.STEPS)
    assert listed["Image processors"] == set(processors.MODELS)
    assert set(table.OPS) == set(auto_augment.NAME_TO_OP)  # It says "every op".
