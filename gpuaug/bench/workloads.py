"""The work that every contender does, who takes part, and why one cannot."""

from __future__ import annotations

import contextlib
import importlib.util
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from gpuaug._errors import BackendUnavailable
from gpuaug.backends.choice import resolve_device

MEAN = (0.485, 0.456, 0.406)
STD = (0.229, 0.224, 0.225)
CROP_AREA = (0.08, 1.0)
CROP_ASPECT = (3 / 4, 4 / 3)
PHOTO_DEGREES = 30
PHOTO_STEPS = "decode, random resized crop, rotation, flip, normalize"
PHOTO_BATCH_SIZE = 32


@dataclass(frozen=True)
class Case:
    """A workload on some samples. A sample is its image's file, and its mask's if it has one.

    `outputs` names the parts of a batch, each "images" or "masks". `step`, if there is one,
    consumes each batch on the clock.
    """

    workload: str
    samples: Sequence[Sequence[str]]
    batch_size: int
    cores: int
    size: tuple[int, int] = (224, 224)
    outputs: tuple[str, ...] = ("images",)
    step: Callable[[Sequence[Any]], None] | None = None


Epochs = Callable[[int], Iterable[Sequence[Any]]]
"""Gives an epoch of so many batches. Each has the case's `outputs`."""


class CyclicSampler:
    """A sampler that goes round the samples in a fixed shuffled order, for `length` at a time."""

    def __init__(self, count: int) -> None:
        self._order = random.Random(0).sample(range(count), count)
        self._next = 0
        self.length = count

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[int]:
        for _ in range(self.length):
            self._next += 1
            yield self._order[(self._next - 1) % len(self._order)]


def epochs_of(loader: Iterable[Any], sampler: CyclicSampler, batch_size: int) -> Epochs:
    """Epochs of any length from a loader whose sampler is `sampler`."""

    def epoch(batches: int) -> Iterable[Any]:
        sampler.length = batches * batch_size
        return loader

    return epoch


def random_window(height: int, width: int) -> tuple[slice, slice]:
    """The rows and columns of a random resized crop, for libraries that have no such step."""
    for _ in range(10):
        area = height * width * random.uniform(*CROP_AREA)
        aspect = math.exp(random.uniform(*map(math.log, CROP_ASPECT)))
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            top, left = random.randint(0, height - rows), random.randint(0, width - columns)
            return slice(top, top + rows), slice(left, left + columns)
    side = min(height, width)
    return centre_window((height, width), (side, side))


def centre_window(size: Sequence[int], crop: Sequence[int]) -> tuple[slice, slice]:
    top, left = round((size[0] - crop[0]) / 2), round((size[1] - crop[1]) / 2)
    return slice(top, top + crop[0]), slice(left, left + crop[1])


_LOADERS = "gpuaug.bench.loaders"
_PACKAGES = {
    "skimage.io": "scikit-image",
    "skimage.transform": "scikit-image",
    "nvidia.dali": "nvidia-dali-cuda120",
    "cv2": "opencv-python-headless",
}


@dataclass(frozen=True)
class Contender:
    """`builder` names a function, as "module:name", from a `Case` and `options` to `Epochs`.

    `needs` are modules. They are imported before any clock starts.
    """

    name: str
    builder: str
    device: str = "cpu"
    cached: bool = False
    needs: tuple[str, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    augments: bool = True

    def obstacle(self) -> str | None:
        """Why it cannot run on this machine."""
        if self.device == "cuda" and not torch.cuda.is_available():
            return "torch finds no CUDA device"
        try:
            resolve_device(self.device)
        except BackendUnavailable as error:
            return str(error)
        return missing_package(self.needs)


def missing_package(modules: Iterable[str]) -> str | None:
    """What to install, if one of these modules is absent."""
    for module in modules:
        with contextlib.suppress(ImportError):  # Its parent package is missing.
            if importlib.util.find_spec(module):
                continue
        return f"not installed: pip install {_PACKAGES.get(module, module)}"
    return None


def ours(backend: str, device: str, cache: str | None = None) -> Contender:
    name = "gpuaug" if backend in ("auto", "cpu") else f"gpuaug-{backend}"
    needs = ("nvidia.dali",) if backend == "dali" else ()
    options = {"backend": backend, "device": device, "cache": cache}
    return Contender(name, f"{_LOADERS}:with_gpuaug", device, cache is not None, needs, options)


SKIMAGE = Contender("scikit-image", f"{_LOADERS}:with_skimage", needs=("skimage.transform",))
TORCHVISION = Contender("torchvision", f"{_LOADERS}:with_torchvision", needs=("torchvision",))


def standard_contenders() -> list[Contender]:
    """The rows of `gpuaug bench`."""
    on_cpu = [ours("cpu", "cpu"), ours("cpu", "cpu", "ram")]
    on_cpu += [ours("kornia", "cpu"), ours("dali", "cpu")]
    gpu = "mps" if torch.backends.mps.is_available() else "cuda"
    on_gpu = [ours("dali", "cuda"), ours("kornia", gpu), ours("auto", gpu, "device")]
    return [SKIMAGE, TORCHVISION, *on_cpu, *on_gpu]
