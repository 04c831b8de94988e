"""Whole recipes take few launches on a card, and give the CPU's batch."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import gpuaug
from benchmarks.loaders import gpuaug_transform
from gpuaug import transforms as T
from gpuaug.backends import triton
from tests.backends.programs import encoded, picture
from tests.loading import blocks, load

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::gpuaug.GpuaugWarning")]
pytest.importorskip("triton", minversion="3.6")

SIZE = (32, 32)
ON_CARD = {"backend": "kornia", "device": "cuda"}
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.1)
MOVES = [T.RandomRotation(10), T.RandomZoom((0.5, 2)), T.RandomCrop(SIZE)]
RECIPES = {
    "crop": (gpuaug_transform("small", SIZE), 4),
    "readme": (T.Compose([T.RandomRotation(30), T.Resize(SIZE)]), 6),
    "simclr": (gpuaug_transform("simclr", SIZE).transforms[0], 14),
    "streets": (T.Compose([*MOVES, JITTER, T.Normalize(0.5, 0.25)]), 16),
    "randaugment": (gpuaug_transform("randaugment", SIZE), 24),
    "perspective": (T.Compose([T.Resize(SIZE), T.RandomPerspective(p=1)]), 5),
}


def samples_for(recipe, count, progressive=False):
    rng, samples = np.random.default_rng(0), []
    for number in range(count):
        size = (40, 50) if number % 3 else (36, 110)
        file = encoded(picture(rng, size), progressive=progressive and number % 4 == 3)
        mask = [gpuaug.Mask(blocks(*size, 4))] * (recipe == "streets")
        samples.append((gpuaug.Image(file), *mask))
    return samples


@pytest.fixture
def launches(card, monkeypatch):
    """Counts a batch's launches, uploads included, and skips the slow run of the kernels."""
    monkeypatch.setattr(
        triton, "_launch", lambda name, *_: torch.cuda.current_stream().launch(name)
    )

    def count(samples, transform, backend="kornia", seed=0):
        card.launches.clear()
        options = {"transform": transform, "backend": backend, "seed": seed}
        with gpuaug.DataLoader(samples, len(samples), **options) as loader:
            list(loader)
        return len(card.launches)

    return count


@pytest.mark.standin
@pytest.mark.parametrize("recipe", RECIPES)
def test_launches_do_not_grow_with_the_batch(recipe, launches):
    transform, most = RECIPES[recipe]
    for count in (8, 64, 256):
        assert 2 < launches(samples_for(recipe, count), transform, seed=count) <= most


@pytest.mark.standin
@pytest.mark.parametrize("recipe", RECIPES)
def test_dali_hands_a_mixed_batch_to_the_kernels(recipe, launches):
    pytest.importorskip("nvidia.dali")
    transform, most = RECIPES[recipe]
    # DALI's outputs, resampled or only cut, are copied out, and its floats take a kernel apart.
    assert launches(samples_for(recipe, 64, progressive=True), transform, "dali") <= most + 3


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_the_cpus_batch(recipe):
    samples, transform = samples_for(recipe, 6), RECIPES[recipe][0]
    (images, *masks), (expected, *right) = (load(samples, transform, on) for on in (ON_CARD, None))
    # No recipe stretches values by more than its Normalize does.
    assert (images - expected).abs().flatten(1).mean(1).max() < 2 / 255
    assert_close(masks, right, atol=0, rtol=0)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    ("mixer", "dtype"),
    [(T.MixUp, torch.float32), (T.MixUp, torch.uint8), (T.CutMix, torch.float16)],
)
def test_a_mixer_is_one_kernel_for_each_tensor(mixer, dtype, layout, card):
    rng = np.random.default_rng(0)
    samples = [{"image": gpuaug.Image(picture(rng, (20, 30))), "label": n} for n in range(5)]
    for number, sample in enumerate(samples if mixer is T.CutMix else ()):
        sample["mask"] = gpuaug.Mask(blocks(20, 30, 4).astype(np.int64) + 2**40 * number)
    options = {"batch_transform": mixer(num_classes=5), "dtype": dtype, "memory_format": layout}
    found, expected = (load(samples, None, on, **options) for on in (ON_CARD, None))
    assert found["image"].stride() == expected["image"].stride()
    # A blend of two levels may fall on a tie.
    assert_close(
        found["image"], expected["image"], atol=1 if dtype == torch.uint8 else 1e-3, rtol=0
    )
    assert_close(found | {"image": None}, expected | {"image": None}, atol=1e-6, rtol=0)
    assert card is None or card.count("triton mix") == len(found) - 1


def test_torch_mixes_where_the_kernel_cannot_launch(monkeypatch):
    monkeypatch.setattr("gpuaug.transforms.mixing.kernel.mix", None)
    monkeypatch.setattr("gpuaug.transforms.mixing.mixers._kernel_failures", [])
    samples, mixer = samples_for("crop", 3)[1:], T.CutMix(labels_getter=None)
    with pytest.warns(gpuaug.GpuaugWarning, match="mixers' Triton kernel"):
        found = load(samples, None, ON_CARD, batch_transform=mixer)
    assert_close(found, load(samples, batch_transform=mixer))
