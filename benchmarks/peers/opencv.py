"""Albumentations on OpenCV: one thread a worker, RGB from the decoder, uint8 until Normalize.

Its resizes are OpenCV's bilinear, which does not antialias, and its rotation and zoom are one
warp. Both are the fastest that it offers.
"""

from __future__ import annotations

import functools
from typing import Any

import albumentations as A
import cv2
import numpy as np
from albumentations.pytorch import ToTensorV2

from gpuaug.bench import workloads as work
from gpuaug.bench.loaders import Mapped, in_workers
from gpuaug.bench.workloads import Case, Epochs


def with_albumentations(case: Case, decoded: bool = False) -> Epochs:
    """With `decoded`, the workers inherit every image as an array."""
    _one_thread()
    transform = _transform(case)
    samples: Any = [read(*files) for files in case.samples] if decoded else case.samples
    load = functools.partial(_augment if decoded else _read_and_augment, transform)
    return in_workers(
        case, Mapped(samples, load), worker_init_fn=functools.partial(_start_worker, transform)
    )


def _start_worker(transform: A.Compose, worker: int) -> None:
    _one_thread()
    transform.set_random_seed(worker)  # Or every worker would draw the same numbers.


def _one_thread() -> None:
    cv2.setNumThreads(0)
    cv2.ocl.setUseOpenCL(False)


def _transform(case: Case) -> A.Compose:
    if case.workload == "eval":
        steps = [A.SmallestMaxSize(work.EVAL_SIDE), A.CenterCrop(*case.size)]
    elif case.workload == "streets":
        degrees = (-work.STREET_DEGREES, work.STREET_DEGREES)
        turn = A.Affine(scale=work.STREET_ZOOM, keep_ratio=True, rotate=degrees, p=1)
        steps = [turn, A.RandomCrop(*case.size), A.HorizontalFlip()]
    else:
        steps = [A.RandomResizedCrop(case.size), A.Rotate(work.PHOTO_DEGREES, p=1)]
        steps += [A.HorizontalFlip()]
    return A.Compose([*steps, A.Normalize(work.MEAN, work.STD), ToTensorV2()])


def read(image: str, mask: str | None = None) -> tuple[np.ndarray, ...]:
    pixels = cv2.imread(image, cv2.IMREAD_COLOR_RGB)
    return (pixels,) if mask is None else (pixels, cv2.imread(mask, cv2.IMREAD_UNCHANGED))


def _read_and_augment(transform: A.Compose, *files: str) -> tuple[Any, ...]:
    return _augment(transform, *read(*files))


def _augment(transform: A.Compose, image: Any, mask: Any = None) -> tuple[Any, ...]:
    if mask is None:
        return (transform(image=image)["image"],)
    result = transform(image=image, mask=mask)
    return result["image"], result["mask"].long()
