"""Seeded programs whose results are recorded. Add programs, and change none that has a record."""

import random
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils import data
from torchvision.transforms import v2

import gpuaug
from gpuaug import transforms as T
from tests.release.samples import (
    SIZES,
    Samples,
    Stream,
    grey_picture,
    grouped,
    labelled,
    picture,
    scene,
    segmented,
    with_boxes,
    with_points,
    with_rotated_boxes,
)
from tests.release.summaries import LEVELS, rows_of

ON_THE_CPU = {"backend": "cpu", "device": "cpu"}
# Posterize, solarize and equalize magnify the rounding of a step before them.
LEVELS_AFTER_A_THRESHOLD = 8


def loader_of(dataset, **options):
    """By default it leaves a batch as a list, so that its samples may differ in size."""
    defaults = {"batch_size": 4, "seed": 7, "collate_fn": list}
    return gpuaug.DataLoader(dataset, **defaults | options | ON_THE_CPU)


def two_epochs(dataset, first=None, **options):
    with loader_of(dataset, **options) as loader:
        if first is not None:
            loader.set_epoch(first)
        return rows_of([*loader, *loader])


class Lean(T.Geometric):
    def matrix(self, size, rng):
        return [[1, rng.uniform(-0.4, 0.4), rng.normal()], [0, 1, 0]]


def dimmed(image):
    return image * gpuaug.rng().uniform(0.2, 1)


def dimmed_by_torch(image):
    return v2.functional.adjust_brightness(image, torch.rand(()).item())


def numbered(index, size):
    draws = [gpuaug.rng().integers(1000) for _ in range(2)]
    return with_points(index, size) | {"index": index, "draws": np.array(draws)}


def globally_numbered(index, size):
    draws = [random.randrange(1000), np.random.randint(1000), torch.randint(1000, ()).item()]
    return numbered(index, size) | {"draws": np.array(draws)}


def sometimes_bad(index, size):
    return numbered(index, size) | ({} if index % 3 else {"image": gpuaug.Image(b"no image")})


class Case(NamedTuple):
    """A transform, what sets it apart from others of its class, and the samples that it gets."""

    transform: T.Transform
    variant: str = ""
    make: Callable = picture
    count: int = 6
    levels: float = LEVELS

    @property
    def name(self):
        kind = next(kind for kind in type(self.transform).__mro__ if kind.__name__ in T.__all__)
        return f"{kind.__name__} {self.variant}".strip()


Geometry = partial(Case, make=scene)
Fixed = partial(Case, count=2)
Policy = partial(Case, make=with_points, count=40, levels=LEVELS_AFTER_A_THRESHOLD)
FLIP, TURN = T.RandomHorizontalFlip(), T.RandomRotation(40)
CROP, JITTER = T.RandomResizedCrop((32, 40)), T.ColorJitter(0.5, 0.5, 0.5, 0.2)

CASES = [
    Fixed(T.CenterCrop((50, 31)), make=scene),
    Fixed(T.Letterbox((40, 44), fill=114), make=scene),
    Fixed(T.Pad([1, 2, 3, 4], fill=50), make=scene),
    Fixed(T.Resize(37), make=scene),
    Fixed(T.SanitizeBoundingBoxes(min_size=12), make=scene),
    Geometry(FLIP),
    Geometry(T.RandomVerticalFlip()),
    Geometry(TURN),
    Geometry(T.RandomRotation(90, expand=True), "expanded"),
    Geometry(T.RandomZoom((0.5, 2))),
    Geometry(T.RandomAffine(30, (0.2, 0.3), (0.7, 1.4), (-15, 15, -10, 10))),
    Geometry(T.RandomPerspective(0.6, p=0.7)),
    Geometry(T.ElasticTransform(40, 4)),
    Geometry(Lean(fill=128)),
    Geometry(T.RandomCrop((32, 24))),
    Geometry(T.RandomCrop(60, 3, pad_if_needed=True, padding_mode="reflect"), "padded"),
    Geometry(CROP),
    Geometry(T.RandomIoUCrop(), count=10),
    Geometry(T.RandomResize(30, 70)),
    Geometry(T.RandomShortestSize([31, 37, 43, 59], max_size=70)),
    Geometry(T.RandomZoomOut(70, (1, 2), p=0.7)),
    Geometry(T.ScaleJitter((50, 60), (0.5, 1.5))),
    # A draw is spent or spared even where it decides nothing, and that shifts all later ones.
    Case(T.RandomHorizontalFlip(0), "never", count=3),
    Case(T.RandomVerticalFlip(1), "always", count=3),
    Case(T.RandomRotation((20, 20)), "by one angle", count=3),
    Case(T.RandomAffine(20), "that only turns", count=3),
    Case(T.RandomCrop(45), "as wide as an image", count=3),
    Case(T.ColorJitter(contrast=0.8), "of one factor", count=3),
    # These reject draws, and some samples run out of attempts.
    Case(T.RandomResizedCrop(32, (0.5, 1), (1.5, 4)), "that seldom fits", with_points, 10),
    Case(T.RandomErasing(1, (0.5, 0.9), (1.5, 4)), "that seldom fits", count=10),
    Case(T.RandomPerspective(1, 1), "that may fold", with_points, 10),
    Case(JITTER),
    Case(T.RandomPhotometricDistort((0.5, 1.5), hue=(-0.3, 0.3)), count=16),
    Case(T.RandomChannelPermutation()),
    Case(T.RandomGrayscale(0.5)),
    Case(T.RandomInvert()),
    Case(T.RandomAutocontrast()),
    Case(T.RandomEqualize()),
    Case(T.RandomPosterize(2)),
    Case(T.RandomSolarize(120)),
    Case(T.RandomAdjustSharpness(3)),
    Case(T.GaussianBlur(5, (0.2, 1))),
    Case(T.GaussianNoise(sigma=0.2)),
    Case(T.JPEG((5, 95))),
    Case(T.RandomErasing(0.7)),
    Case(T.RandomErasing(1, value="random"), "with noise"),
    Case(T.Lambda(lambda image: dimmed(image).to(image.dtype))),
    Fixed(T.Grayscale()),
    Fixed(T.RGB(), make=grey_picture),
    Fixed(T.Normalize([0.2, 0.5, 0.6], [0.9, 1.0, 1.4])),
    Fixed(T.ToDtype(torch.uint16, scale=True)),
    Fixed(T.ConvertImageDtype()),
    Fixed(T.ToTensor()),
    Fixed(T.ToImage()),
    Fixed(T.PILToTensor()),
    Fixed(T.ToPureTensor()),
    Policy(T.RandAugment(magnitude=15)),
    Policy(T.TrivialAugmentWide(), levels=LEVELS),
    *(Policy(T.AutoAugment(policy), policy.value) for policy in T.AutoAugmentPolicy),
    Geometry(T.Compose([TURN, T.RandomZoom((0.8, 2)), T.RandomCrop(40), FLIP, JITTER])),
    Case(T.RandomApply([TURN, JITTER], 0.6), make=with_points),
    Case(T.RandomChoice([TURN, CROP, JITTER]), make=with_points),
    Case(T.RandomChoice([TURN, CROP, JITTER], [1, 3, 2]), "weighted", with_points),
    Case(T.RandomOrder([TURN, CROP, FLIP]), make=with_points),
    Case(T.Views(CROP, T.Compose([TURN, JITTER])), make=with_points),
    Case(T.Compose([TURN, T.Views(CROP, CROP), FLIP]), "around views", with_points),
    Case(
        T.RandomOrder([T.RandomApply([T.RandomChoice([TURN, T.Compose([CROP, FLIP])])]), JITTER]),
        "of containers",
        with_points,
        10,
    ),
    Case(CROP, "on groups", grouped),
    Fixed(T.PadToSize((60, 70), fill=50), make=scene),
    Geometry(T.RandomCrop((16, 24), max_class_share=0.4), "with a class share"),
    Case(T.RandomAffine(30, scale=(1, 1.5)), "of rotated boxes", with_rotated_boxes),
    Fixed(T.Resize(37, T.InterpolationMode.LANCZOS), "by Lanczos"),
    Policy(T.AugMix(), count=12),
    Fixed(T.FiveCrop(24), make=with_points),
    Fixed(T.TenCrop(24), make=with_points),
]

MIXUP, CUTMIX = T.MixUp(alpha=0.8, num_classes=4), T.CutMix(num_classes=4)
MIXERS = [
    Case(MIXUP, make=labelled),
    Case(CUTMIX, make=lambda index, size: segmented(index, size) | {"label": index % 4}),
    Case(T.Mosaic(), make=scene),
    Case(T.Mosaic(0.6, num_classes=4), "of labels", labelled),
    Case(T.Compose([MIXUP, CUTMIX]), "of mixers", labelled),
    Case(T.RandomChoice([MIXUP, CUTMIX]), "of mixers", labelled, 16),
    Case(T.RandomApply([CUTMIX]), "of mixers", labelled, 16),
    Case(T.Mosaic(scale=(0.5, 1.5), fill=114), "rescaled", scene),
    Case(T.MixUp(alpha=32, p=0.5), "of boxes", with_boxes),
    Case(T.CutMix(num_classes=4, p=0.5, label_smoothing=0.1), "smoothed", labelled),
    Case(T.Compose([T.Mosaic(), T.RandomAffine(10, fill=114), JITTER]), "after a mixer", scene),
]


def as_transform(case):
    # The last step's size shows how many numbers were drawn before it.
    steps = T.Compose([case.transform, T.RandomZoomOut(side_range=(1, 1.4), p=1)])
    return two_epochs(Samples(case.make, case.count), transform=steps)


def in_getitem(case):
    return two_epochs(Samples(case.make, min(case.count, 4), case.transform))


def as_batch_transform(case):
    samples = Samples(case.make, case.count, sizes=SIZES[:1])
    return two_epochs(samples, batch_transform=case.transform, collate_fn=None)


def stacked(dataset=None, **options):
    """Shows the order, `gpuaug.rng()` and a transform's draws, through the default collation."""
    dataset = Samples(numbered, 10) if dataset is None else dataset
    return two_epochs(dataset, **{"transform": CROP, "collate_fn": None} | options)


def seeded_by_torch(program):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(3)
        return program()


def with_no_loader():
    samples = [TURN(numbered(index, SIZES[0])) for index in range(4)]
    return rows_of([[sample | {"image": _planes(sample["image"])} for sample in samples]])


def _planes(image):
    return np.asarray(image).transpose(2, 0, 1) / 255


def with_batch_draws(batch):
    return batch | {"draws": gpuaug.rng().integers(1000, size=len(batch["index"]))}


def as_second_rank():
    return data.DistributedSampler(range(10), num_replicas=2, rank=1)


def translated():
    steps = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.RandomRotation(30)]
    return stacked(transform=v2.Compose([*steps, v2.RandomApply([v2.ColorJitter(0.5, 0.5)])]))


def albumentations():
    import albumentations as A

    colour = A.OneOf([A.RandomBrightnessContrast(), A.RGBShift(), A.RandomGamma()])
    steps = [A.Affine(scale=(0.8, 1.2), rotate=(-20, 20)), A.RandomCrop(24, 24), A.D4(), colour]
    return two_epochs(Samples(segmented, 8), transform=A.Compose(steps))


def timm():
    from timm.data import create_transform

    steps = create_transform(32, is_training=True, normalize=False, auto_augment="rand-m5-n1")
    return two_epochs(Samples(picture, 8), transform=steps)


def untranslated():
    steps = T.Compose([FLIP, T.ToTensor(), dimmed, dimmed_by_torch, CROP])
    return two_epochs(Samples(picture, 6), transform=steps)


LOADERS = {
    "in order": stacked,
    "with seed 0": lambda: stacked(seed=0, shuffle=True),
    "shuffled": lambda: stacked(shuffle=True),
    "shuffled, with workers": lambda: stacked(shuffle=True, num_workers=2),
    "from epoch 5": lambda: stacked(shuffle=True, first=5),
    "seeded by torch": lambda: seeded_by_torch(lambda: stacked(shuffle=True, seed=None)),
    "seeded by a generator": lambda: stacked(
        shuffle=True, seed=None, generator=torch.Generator().manual_seed(3)
    ),
    "with a weighted sampler": lambda: stacked(
        sampler=data.WeightedRandomSampler(range(1, 11), 10)
    ),
    "as the second rank": lambda: stacked(sampler=as_second_rank(), first=1),
    "of a stream": lambda: stacked(Stream(Samples(numbered, 10))),
    "of a stream, with workers": lambda: stacked(Stream(Samples(numbered, 10)), num_workers=2),
    "of a shuffled pipe": lambda: stacked(
        data.datapipes.iter.IterableWrapper(Stream(Samples(numbered, 10))).shuffle()
    ),
    "whose workers use the global generators": lambda: stacked(
        Samples(globally_numbered, 10), num_workers=2
    ),
    "that skips": lambda: stacked(Samples(sometimes_bad, 10), on_error="skip"),
    "that replaces": lambda: stacked(Samples(sometimes_bad, 10), on_error="replace"),
    "after calls in __getitem__": lambda: stacked(Samples(numbered, 6, TURN, FLIP, TURN)),
    "with rng() in batch_transform": lambda: stacked(batch_transform=with_batch_draws),
    "with torchvision's steps": translated,
    "with Albumentations' steps": albumentations,
    "with timm's steps": timm,
    "with functions as steps": untranslated,
}


class Program(NamedTuple):
    run: Callable[[], list]
    case: Case | None = None


PROGRAMS = {
    **{f"{c.name}, as transform": Program(partial(as_transform, c), c) for c in CASES},
    **{f"{c.name}, in __getitem__": Program(partial(in_getitem, c), c) for c in CASES},
    **{f"{c.name}, as batch_transform": Program(partial(as_batch_transform, c), c) for c in MIXERS},
    **{f"A loader {name}": Program(run) for name, run in LOADERS.items()},
    "No loader": Program(partial(seeded_by_torch, with_no_loader)),
}
assert len(PROGRAMS) == 2 * len(CASES) + len(MIXERS) + len(LOADERS) + 1, "two cases share a name"
