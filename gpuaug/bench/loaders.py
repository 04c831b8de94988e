"""The workloads as users write them with gpuaug, torchvision and scikit-image."""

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


def with_gpuaug(case: Case, **options: Any) -> Epochs:
    sampler, dataset = CyclicSampler(len(case.samples)), Mapped(case.samples, leaves)
    transform = gpuaug_transform(case.workload)
    loader: Any = gpuaug.DataLoader(
        dataset, case.batch_size, sampler=sampler, transform=transform, **options
    )
    return epochs_of(loader, sampler, case.batch_size)


def leaves(image: str, mask: str | None = None) -> tuple[Any, ...]:
    return (gpuaug.Image(image),) if mask is None else (gpuaug.Image(image), gpuaug.Mask(mask))


def gpuaug_transform(workload: str) -> T.Compose:
    size, steps = work.WORKLOADS[workload].size, list[Any]()
    if workload == "eval":
        steps += [T.Resize(work.EVAL_SIDE), T.CenterCrop(size)]
    elif workload == "streets":
        steps += [T.RandomRotation(work.STREET_DEGREES), T.RandomZoom(work.STREET_ZOOM)]
        steps += [T.RandomCrop(size), T.RandomHorizontalFlip()]
    else:
        steps += [T.RandomResizedCrop(size), T.RandomRotation(work.PHOTO_DEGREES)]
        steps += [T.RandomHorizontalFlip()]
    return T.Compose([*steps, T.Normalize(work.MEAN, work.STD)])


def with_torchvision(case: Case) -> Epochs:
    """v2 transforms in uint8: on tensors, as its guide advises, but for streets.

    Pillow warps those faster.
    """
    load: Any = _torchvision_street if case.workload == "streets" else _torchvision_photo
    transform = torchvision_transform(case.workload)
    return in_workers(case, Mapped(case.samples, functools.partial(load, transform)))


def torchvision_transform(workload: str) -> Any:
    from torchvision.transforms import v2

    size, bilinear = work.WORKLOADS[workload].size, v2.InterpolationMode.BILINEAR
    if workload == "eval":
        steps = [v2.Resize(work.EVAL_SIDE), v2.CenterCrop(size)]
    elif workload == "streets":
        turn = v2.RandomAffine(
            work.STREET_DEGREES, scale=work.STREET_ZOOM, interpolation=bilinear, fill=None
        )
        steps = [turn, v2.RandomCrop(size), v2.RandomHorizontalFlip()]
    else:
        turn = v2.RandomRotation(work.PHOTO_DEGREES, bilinear, fill=None)
        steps = [v2.RandomResizedCrop(size), turn, v2.RandomHorizontalFlip()]
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    to_float += [v2.Normalize(work.MEAN, work.STD, inplace=True)]
    return v2.Compose([v2.Compose(steps), v2.Compose(to_float)])


def _torchvision_photo(transform: Any, path: str) -> tuple[torch.Tensor]:
    from torchvision import io

    pixels: Any
    try:
        pixels = io.decode_image(path, "RGB")
    except RuntimeError:  # It reads fewer formats than Pillow.
        pixels = read_rgb(path)
    return (transform(pixels),)


def _torchvision_street(transform: Any, path: str, mask: str) -> tuple[torch.Tensor, ...]:
    geometry, to_float = transform.transforms
    # As a palette image, the mask is resampled by its nearest pixel.
    image, labels = geometry(read_rgb(path), PIL.Image.open(mask).convert("P"))
    return to_float(image), torch.from_numpy(np.asarray(labels, np.int64))


def read_rgb(path: str) -> PIL.Image.Image:
    with PIL.Image.open(path) as image:
        image.load()
        return image if image.mode == "RGB" else image.convert("RGB")


def with_skimage(case: Case) -> Epochs:
    """In float32. Pillow reads the files, as it does behind `skimage.io.imread`."""
    loads: dict[str, Callable[..., Any]] = {"eval": _skimage_eval, "streets": _skimage_street}
    load = loads.get(case.workload, _skimage_photo)
    return in_workers(case, Mapped(case.samples, functools.partial(load, case.size)))


def _skimage_photo(size: tuple[int, int], path: str) -> tuple[torch.Tensor]:
    from skimage import transform, util

    image = np.asarray(read_rgb(path))
    image = transform.resize(util.img_as_float32(image[work.random_window(*image.shape[:2])]), size)
    image = transform.rotate(image, random.uniform(-work.PHOTO_DEGREES, work.PHOTO_DEGREES))
    return (_normalized(image[:, :: random.choice((1, -1))]),)


def _skimage_eval(size: tuple[int, int], path: str) -> tuple[torch.Tensor]:
    from skimage import transform, util

    image = util.img_as_float32(np.asarray(read_rgb(path)))
    image = transform.resize(image, work.eval_size(*image.shape[:2]))
    return (_normalized(image[work.centre_window(image.shape, size)]),)


def _skimage_street(size: tuple[int, int], path: str, mask: str) -> tuple[torch.Tensor, ...]:
    """Rotation, zoom and crop in one warp."""
    from skimage import transform, util

    image, labels = np.asarray(read_rgb(path)), np.asarray(PIL.Image.open(mask))
    centre = (np.array(labels.shape[::-1]) - 1) / 2
    corner = [random.randint(0, labels.shape[axis] - size[axis]) for axis in (1, 0)]
    backward = transform.AffineTransform(translation=corner - centre) + transform.AffineTransform(
        scale=1 / random.uniform(*work.STREET_ZOOM),
        rotation=np.radians(random.uniform(-work.STREET_DEGREES, work.STREET_DEGREES)),
        translation=centre,
    )
    image = transform.warp(util.img_as_float32(image), backward, output_shape=size)
    labels = transform.warp(
        labels.astype(np.float32), backward, output_shape=size, order=0, preserve_range=True
    )
    flip = random.choice((1, -1))
    return _normalized(image[:, ::flip]), torch.from_numpy(labels[:, ::flip].astype(np.int64))


def _normalized(image: np.ndarray) -> torch.Tensor:
    return torch.from_numpy((image - _MEAN) / _STD).permute(2, 0, 1)
