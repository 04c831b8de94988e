"""The workloads as users write them with gpuaug."""

from __future__ import annotations

from typing import Any

import numpy as np

import gpuaug
from benchmarks import workloads as work
from gpuaug import transforms as T
from gpuaug.bench.loaders import Mapped, gpuaug_photo_steps, in_gpuaug, leaves
from gpuaug.bench.workloads import MEAN, STD, Case, Epochs


def with_gpuaug(case: Case, **options: Any) -> Epochs:
    samples = arrays_of(case) if work.takes_arrays(case) else case.samples
    # `Views` makes the tuple itself.
    load = gpuaug.Image if case.workload == "simclr" else leaves
    transform = gpuaug_transform(case.workload, case.size)
    return in_gpuaug(case, Mapped(samples, load), transform, **options)


def arrays_of(case: Case) -> list[tuple[np.ndarray]]:
    return [(pixels,) for pixels in np.load(case.samples[0][0])]


def gpuaug_transform(workload: str, size: tuple[int, int] | None = None) -> T.Transform:
    steps = _steps(workload, size or work.WORKLOADS[workload].size)
    transform = T.Compose([*steps, T.Normalize(MEAN, STD)])
    return T.Views(transform, transform) if workload == "simclr" else transform


def _steps(workload: str, size: tuple[int, int]) -> list[Any]:
    crop, flip = T.RandomResizedCrop(size), T.RandomHorizontalFlip()
    match workload:
        case "eval":
            return [T.Resize(work.EVAL_SIDE), T.CenterCrop(size)]
        case "streets":
            turn = [T.RandomRotation(work.STREET_DEGREES), T.RandomZoom(work.STREET_ZOOM)]
            return [*turn, T.RandomCrop(size), flip]
        case "small" | "small-cached":
            return [crop, flip]
        case "tiny" | "tiny-step":
            return [T.RandomCrop(size, padding=work.TINY_PADDING), flip]
        case "simclr":
            jitter = T.RandomApply([T.ColorJitter(*work.JITTER)], work.JITTER_P)
            blur = T.RandomApply([T.GaussianBlur(work.BLUR_KERNEL, work.BLUR_SIGMA)], work.BLUR_P)
            return [crop, flip, jitter, T.RandomGrayscale(work.GREY_P), blur]
        case "randaugment":
            return [crop, flip, T.RandAugment(), T.RandomErasing()]
    return gpuaug_photo_steps(size)
