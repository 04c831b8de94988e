from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import PIL.Image
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import default_collate

import gpuaug
from gpuaug import transforms as T
from tests.loading import blocks, load, noise

Pair = namedtuple("Pair", "image label")


@dataclass(frozen=True)
class Record:
    image: object
    label: object


NESTS = [
    lambda image, i: (image, i),
    lambda image, i: [i, "name", 0.5, image],
    lambda image, i: Pair(image, np.array([i, i])),
    lambda image, i: {"a": {"b": (image, [i, 2])}, "c": torch.tensor(i)},
    lambda image, i: OrderedDict(z=True, image=image),
]


@pytest.mark.parametrize("make", NESTS)
def test_the_batch_has_the_nest_that_torch_gives(make):
    pixels = [noise(4, 5, seed=i) for i in range(3)]
    found = load([make(gpuaug.Image(p), i) for i, p in enumerate(pixels)], dtype=torch.uint8)
    expected = default_collate([make(p, i) for i, p in enumerate(pixels)])
    assert repr(found) == repr(expected)


def test_dataclasses_are_nests():
    batch = load([Record(gpuaug.Image(noise(4, 5)), Record(i, "x")) for i in range(2)])
    assert batch.image.shape == (2, 3, 4, 5)
    assert (batch.label.image.tolist(), batch.label.label) == ([0, 1], ["x", "x"])


def test_dicts_are_matched_by_key():
    image = gpuaug.Image(noise(4, 5))
    assert load([{"x": image, "y": 1}, {"y": 2, "x": image}])["y"].tolist() == [1, 2]


@pytest.mark.parametrize(
    "odd", [lambda image: (image,), lambda image: (1, image), lambda image: (image, image)]
)
def test_samples_with_unlike_nests_are_named(odd):
    image = gpuaug.Image(noise(4, 5))
    with pytest.raises(gpuaug.SampleError, match=r"dataset\[1\].*differ"):
        load([(image, 1), odd(image)])


def test_one_pil_image_is_a_leaf_and_two_need_marks():
    image, mask = PIL.Image.new("RGB", (6, 4), "red"), PIL.Image.fromarray(blocks(4, 6, 2))
    assert load([(image, 3)], T.Resize(2))[0].shape == (1, 3, 2, 3)
    with pytest.raises(gpuaug.SampleError, match=r"leaves=\{1: gpuaug.Mask\}"):
        load([(image, mask)])
    for sample, marks in [
        ((image, mask), {1: gpuaug.Mask}),
        ((image, {"m": mask}), {(1, "m"): gpuaug.Mask}),
    ]:
        target = load([sample], leaves=marks)[1]
        assert (target["m"] if isinstance(target, dict) else target)[0].tolist() == blocks(
            4, 6, 2
        ).tolist()
    with pytest.raises(gpuaug.SampleError, match="names 'mask'"):
        load([{"image": image}], leaves={"mask": gpuaug.Mask})


def test_pad_collate(backend):
    samples = [
        {
            "image": gpuaug.Image(noise(*size)),
            "mask": gpuaug.Mask(blocks(*size), fill=255),
            "masks": gpuaug.Masks(np.ones((count, *size))),
            "boxes": gpuaug.Boxes([[0, 0, 2, 2]] * count, fields=("masks", "words")),
            "words": ["a"] * count,
            "id": count,
        }
        for size, count in [((5, 9), 1), ((7, 3), 2)]
    ]
    batch, sizes = load(samples, None, backend, collate_fn=gpuaug.pad_collate((1, 2, 3), 4))
    assert sizes.tolist() == [[5, 9], [7, 3]]
    assert batch["image"].shape == (2, 3, 8, 12)
    assert_close(batch["image"][1, :, :7, :3], noise(7, 3) / 255)
    assert batch["image"][1, :, 7, 11].tolist() == [1, 2, 3]
    assert (batch["mask"] == 255).sum((1, 2)).tolist() == [96 - 45, 96 - 21]
    assert [(m.shape, m.sum()) for m in batch["masks"]] == [((1, 8, 12), 45), ((2, 8, 12), 42)]
    assert [len(boxes) for boxes in batch["boxes"]] == [1, 2]
    assert (batch["words"], batch["id"].tolist()) == ([["a"], ["a", "a"]], [1, 2])


def test_batches_that_are_kept_are_never_overwritten(backend):
    shades = [gpuaug.Image(np.full((300, 300, 3), shade, np.uint8)) for shade in range(24)]
    with gpuaug.DataLoader(shades, **backend) as loader:
        corners = [batch[0, :, :2] for index, batch in enumerate(loader) if index % 3 == 0]
    assert [round(corner.mean().item() * 255) for corner in corners] == list(range(0, 24, 3))


@pytest.fixture
def voc_pair():
    mask = PIL.Image.fromarray(blocks(8, 8, 2))
    mask.putpalette(list(range(256)) * 3)
    return PIL.Image.new("RGB", (8, 8), "red"), mask


@pytest.mark.parametrize(
    "prepare",
    [
        lambda image, mask: (gpuaug.Image(image), mask),
        lambda image, mask: (T.Resize(8)(image), T.Resize(8)(mask)),
        lambda image, mask: T.Resize(8)(image, mask),
    ],
)
def test_a_palette_mask_is_never_taken_for_an_image(voc_pair, prepare):
    with pytest.raises(gpuaug.SampleError, match=r"leaves=\{1: gpuaug.Mask\}"):
        load([prepare(*voc_pair)])
    _, masks = load([prepare(*voc_pair)], leaves={1: gpuaug.Mask})
    assert masks[0].tolist() == blocks(8, 8, 2).tolist()


def test_marking_a_mask_again_keeps_its_options():
    mask = gpuaug.Mask(np.uint8([[0, 255]]), threshold=127, fill=9)
    (masks,) = load([[mask]], T.Pad([1, 0]), leaves={0: gpuaug.Mask})
    assert masks.tolist() == [[[9, 0, 1, 9]]]


def test_unmarked_pixels_are_not_left_behind_in_silence():
    with pytest.raises(gpuaug.SampleError, match=r"sample\[0\].*no leaf"):
        load([(noise(8, 9), gpuaug.Mask(blocks(8, 9)))], T.CenterCrop(4))
    with pytest.warns(gpuaug.GpuaugWarning, match=r"sample\[1\].*no leaf"):
        load([(gpuaug.Image(noise(8, 9)), blocks(8, 9))], T.CenterCrop(4))
