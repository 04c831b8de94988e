"""A batch is planned as one table, but a sample's result must not depend on the other rows."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.loading import blocks, noise


class Mirror(v2.Transform):
    """A step with no translation, after which some rows of a table start afresh."""

    def transform(self, leaf, params):
        return v2.functional.horizontal_flip(leaf)


STEPS = [
    T.RandomResizedCrop((30, 40)),
    T.Resize(33),
    T.RandomCrop(36, pad_if_needed=True, fill=90),
    T.Pad(5, padding_mode="reflect"),
    T.RandomHorizontalFlip(),
    T.RandomRotation(40, expand=True, fill=200),
    T.RandomZoom((0.5, 1.5), padding_mode="edge"),
    T.RandomPerspective(0.3),
    T.RandomZoomOut(side_range=(1, 2)),
    T.RandomIoUCrop(),
    T.ElasticTransform(20, 3),
    T.SanitizeBoundingBoxes(min_size=6),
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.ColorJitter(0.4, saturation=0.4),
    T.RandomPhotometricDistort(),
    T.RandomGrayscale(0.5),
    T.RGB(),
    T.GaussianBlur(3),
    T.GaussianNoise(),
    T.RandomErasing(),
    T.RandAugment(),
    T.TrivialAugmentWide(),
    T.AutoAugment(),
    Mirror(),
]


def random_transform(rng, depth=2):
    if not depth:
        return STEPS[rng.integers(len(STEPS))]
    container = (T.Compose, T.RandomApply, T.RandomChoice, T.RandomOrder)[rng.integers(4)]
    return container([random_transform(rng, rng.integers(depth)) for _ in range(3)])


def random_sample(rng):
    height, width = rng.integers(40, 80, 2).tolist()
    pixels = noise(height, width, (3, 3, 1)[rng.integers(3)], int(rng.integers(1000)))
    corners = rng.uniform(0, 25, (rng.integers(4), 2))
    return {
        "image": gpuaug.Image(pixels / 255 if rng.random() < 0.25 else pixels),
        "mask": gpuaug.Mask(blocks(height, width), fill=255),
        "boxes": gpuaug.Boxes(np.hstack([corners, corners + rng.uniform(4, 15, corners.shape)])),
        "labels": torch.arange(len(corners)),
        "points": gpuaug.Keypoints(rng.uniform(0, 40, (3, 2))),
    }


@pytest.mark.filterwarnings("ignore:Mirror")
@pytest.mark.parametrize("seed", range(30))
def test_a_samples_result_does_not_depend_on_its_batch(seed):
    rng = np.random.default_rng(seed)
    transform = T.Compose([random_transform(rng), random_transform(rng)])
    samples = [random_sample(rng) for _ in range(8)]

    def results(batch_size):
        options = {"backend": "cpu", "device": "cpu", "seed": seed, "collate_fn": list}
        with gpuaug.DataLoader(samples, batch_size, transform=transform, **options) as loader:
            return [sample for batch in loader for sample in batch]

    alone, together = results(1), results(8)
    assert len(alone) == 8
    assert_close(together, alone, atol=1e-5, rtol=0)
