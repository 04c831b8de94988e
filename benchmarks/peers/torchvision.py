"""torchvision's v2 transforms in uint8: on tensors, as its guide advises, but for streets.

Pillow warps those faster. `RandAugment` keeps its default of nearest sampling, which is less work
than gpuaug's default of bilinear.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision.transforms import v2

from benchmarks import workloads as work
from benchmarks.loaders import arrays_of
from benchmarks.peers.upload import in_workers_for
from gpuaug.bench import loaders
from gpuaug.bench.workloads import Case, Epochs


def with_torchvision(case: Case, device: str = "cpu") -> Epochs:
    transform = torchvision_transform(case.workload, case.size)
    samples: Any = case.samples
    load: Any = functools.partial(loaders.torchvision_photo, views=len(case.outputs))
    if case.workload == "streets":
        load = _street
    elif work.takes_arrays(case):
        samples, load = arrays_of(case), _array
    return in_workers_for(device, case, loaders.Mapped(samples, functools.partial(load, transform)))


def torchvision_transform(workload: str, size: tuple[int, int] | None = None) -> v2.Compose:
    steps = _steps(workload, size or work.WORKLOADS[workload].size)
    return v2.Compose([v2.Compose(steps), loaders.torchvision_normalize()])


def _steps(workload: str, size: tuple[int, int]) -> list[Any]:
    crop, flip = v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()
    match workload:
        case "eval":
            return [v2.Resize(work.EVAL_SIDE), v2.CenterCrop(size)]
        case "streets":
            bilinear = v2.InterpolationMode.BILINEAR
            turn = v2.RandomAffine(
                work.STREET_DEGREES, scale=work.STREET_ZOOM, interpolation=bilinear, fill=None
            )
            return [turn, v2.RandomCrop(size), flip]
        case "small":
            return [crop, flip]
        case "tiny" | "tiny-step":
            return [v2.RandomCrop(size, padding=work.TINY_PADDING), flip]
        case "simclr":
            jitter = v2.RandomApply([v2.ColorJitter(*work.JITTER)], work.JITTER_P)
            blur = v2.RandomApply([v2.GaussianBlur(work.BLUR_KERNEL, work.BLUR_SIGMA)], work.BLUR_P)
            return [crop, flip, jitter, v2.RandomGrayscale(work.GREY_P), blur]
        case "randaugment":
            return [crop, flip, v2.RandAugment(), v2.RandomErasing()]
    return loaders.torchvision_photo_steps(size)


def _array(transform: v2.Compose, pixels: np.ndarray) -> tuple[torch.Tensor]:
    return (transform(torch.from_numpy(pixels).permute(2, 0, 1)),)


def _street(transform: v2.Compose, path: str, mask: str) -> tuple[torch.Tensor, ...]:
    geometry, normalize = transform.transforms
    # As a palette image, the mask is resampled by its nearest pixel.
    image, labels = geometry(loaders.read_rgb(path), PIL.Image.open(mask).convert("P"))
    return normalize(image), torch.from_numpy(np.asarray(labels, np.int64))
