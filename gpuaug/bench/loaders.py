"""The workload `photos`, as users write it with gpuaug, torchvision and scikit-image."""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

import gpuaug
from gpuaug import transforms as T
from gpuaug.bench import workloads as work
from gpuaug.bench.workloads import Case, CyclicSampler, Epochs, epochs_of

_MEAN, _STD = np.array(work.MEAN, np.float32), np.array(work.STD, np.float32)


class Mapped(torch.utils.data.Dataset[Any]):
    """A dataset whose `__getitem__` calls `load` on a sample's parts."""

    def __init__(self, samples: Sequence[Sequence[Any]], load: Callable[..., Any]) -> None:
        self.samples, self.load = samples, load

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Any:
        return self.load(*self.samples[index])


def in_workers(case: Case, dataset: Mapped, **options: Any) -> Epochs:
    """torch's loader with a persistent worker on each core."""
    sampler = CyclicSampler(len(dataset))
    options.update(num_workers=case.cores, persistent_workers=True)
    loader = torch.utils.data.DataLoader(dataset, case.batch_size, sampler=sampler, **options)
    return epochs_of(loader, sampler, case.batch_size)


def in_gpuaug(case: Case, dataset: Mapped, transform: Any, **options: Any) -> Epochs:
    sampler = CyclicSampler(len(dataset))
    loader: Any = gpuaug.DataLoader(
        dataset, case.batch_size, sampler=sampler, transform=transform, **options
    )
    return epochs_of(loader, sampler, case.batch_size)


def with_gpuaug(case: Case, **options: Any) -> Epochs:
    transform = T.Compose([*gpuaug_photo_steps(case.size), T.Normalize(work.MEAN, work.STD)])
    return in_gpuaug(case, Mapped(case.samples, leaves), transform, **options)


def leaves(image: str, mask: str | None = None) -> tuple[Any, ...]:
    return (gpuaug.Image(image),) if mask is None else (gpuaug.Image(image), gpuaug.Mask(mask))


def gpuaug_photo_steps(size: tuple[int, int]) -> list[Any]:
    turn = T.RandomRotation(work.PHOTO_DEGREES)
    return [T.RandomResizedCrop(size), turn, T.RandomHorizontalFlip()]


def with_torchvision(case: Case) -> Epochs:
    """v2 transforms on uint8 tensors, as its guide advises."""
    from torchvision.transforms import v2

    transform = v2.Compose([*torchvision_photo_steps(case.size), torchvision_normalize()])
    return in_workers(case, Mapped(case.samples, functools.partial(torchvision_photo, transform)))


def torchvision_photo_steps(size: tuple[int, int]) -> list[Any]:
    from torchvision.transforms import v2

    turn = v2.RandomRotation(work.PHOTO_DEGREES, v2.InterpolationMode.BILINEAR, fill=None)
    return [v2.RandomResizedCrop(size), turn, v2.RandomHorizontalFlip()]


def torchvision_normalize() -> Any:
    from torchvision.transforms import v2

    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    return v2.Compose([*to_float, v2.Normalize(work.MEAN, work.STD, inplace=True)])


def torchvision_photo(transform: Any, path: str, views: int = 1) -> list[torch.Tensor]:
    from torchvision import io

    pixels: Any
    try:
        pixels = io.decode_image(path, "RGB")
    except RuntimeError:  # It reads fewer formats than Pillow.
        pixels = read_rgb(path)
    return [transform(pixels) for _ in range(views)]


def read_rgb(path: str) -> PIL.Image.Image:
    with PIL.Image.open(path) as image:
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def with_skimage(case: Case) -> Epochs:
    """In float32. Pillow reads the files, as it does behind `skimage.io.imread`."""
    return in_workers(case, Mapped(case.samples, functools.partial(skimage_photo, case.size)))


def skimage_photo(size: tuple[int, int], path: str) -> tuple[torch.Tensor]:
    from skimage import transform, util

    image = np.asarray(read_rgb(path))
    image = transform.resize(util.img_as_float32(image[work.random_window(*image.shape[:2])]), size)
    image = transform.rotate(image, random.uniform(-work.PHOTO_DEGREES, work.PHOTO_DEGREES))
    return (normalized(image[:, :: random.choice((1, -1))]),)


def normalized(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy((image - _MEAN) / _STD).permute(2, 0, 1)
