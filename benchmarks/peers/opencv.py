"""Albumentations on OpenCV: one thread a worker, RGB from the decoder, uint8 until Normalize.

Its resizes are OpenCV's bilinear, which does not antialias, and its rotation and zoom are one
warp. Both are the fastest that it offers. It has no `RandAugment`.
"""

from __future__ import annotations

import functools
from typing import Any

import albumentations as A
import cv2
import numpy as np
from albumentations.pytorch import ToTensorV2

from benchmarks import workloads as work
from benchmarks.loaders import arrays_of
from gpuaug.bench.loaders import Mapped, in_workers
from gpuaug.bench.workloads import MEAN, PHOTO_DEGREES, STD, Case, Epochs


def with_albumentations(case: Case, decoded: bool = False) -> Epochs:
    """With `decoded`, the workers inherit every image as an array."""
    _one_thread()
    transform = A.Compose([*_steps(case.workload, case.size), A.Normalize(MEAN, STD), ToTensorV2()])
    samples: Any = case.samples
    augment: Any = _two_views if case.workload == "simclr" else _augment
    load = functools.partial(augment, transform)
    if work.takes_arrays(case):
        samples = arrays_of(case)
    elif decoded:
        samples = [read(*files) for files in samples]
    else:
        load = functools.partial(_after_reading, load)
    return in_workers(
        case, Mapped(samples, load), worker_init_fn=functools.partial(start_worker, transform)
    )


def start_worker(transform: A.Compose, worker: int) -> None:
    _one_thread()
    transform.set_random_seed(worker)  # Or every worker would draw the same numbers.


def _one_thread() -> None:
    cv2.setNumThreads(0)
    cv2.ocl.setUseOpenCL(False)


def _steps(workload: str, size: tuple[int, int]) -> list[Any]:
    crop, flip = A.RandomResizedCrop(size), A.HorizontalFlip()
    match workload:
        case "eval":
            return [A.SmallestMaxSize(work.EVAL_SIDE), A.CenterCrop(*size)]
        case "streets":
            degrees = (-work.STREET_DEGREES, work.STREET_DEGREES)
            turn = A.Affine(scale=work.STREET_ZOOM, keep_ratio=True, rotate=degrees, p=1)
            return [turn, A.RandomCrop(*size), flip]
        case "small" | "small-cached":
            return [crop, flip]
        case "tiny" | "tiny-step":
            padded = (side + 2 * work.TINY_PADDING for side in size)
            return [A.PadIfNeeded(*padded), A.RandomCrop(*size), flip]
        case "simclr":
            jitter = A.ColorJitter(*work.JITTER, p=work.JITTER_P)
            blur = A.GaussianBlur((work.BLUR_KERNEL,) * 2, work.BLUR_SIGMA, p=work.BLUR_P)
            return [crop, flip, jitter, A.ToGray(p=work.GREY_P), blur]
    return [crop, A.Rotate(PHOTO_DEGREES, p=1), flip]


def read(image: str, mask: str | None = None) -> tuple[np.ndarray, ...]:
    pixels = cv2.imread(image, cv2.IMREAD_COLOR_RGB)
    return (pixels,) if mask is None else (pixels, cv2.imread(mask, cv2.IMREAD_UNCHANGED))


def _after_reading(augment: Any, *files: str) -> tuple[Any, ...]:
    return augment(*read(*files))


def _two_views(transform: A.Compose, image: Any) -> tuple[Any, ...]:
    return _augment(transform, image) + _augment(transform, image)


def _augment(transform: A.Compose, image: Any, mask: Any = None) -> tuple[Any, ...]:
    if mask is None:
        return (transform(image=image)["image"],)
    result = transform(image=image, mask=mask)
    return result["image"], result["mask"].long()
