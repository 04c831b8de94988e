"""kornia's augmentation modules, on whole batches.

They need images of one size, so each photo is first cut out as uint8 and resized alone, without
antialiasing, as kornia's `RandomResizedCrop` would. On the CPU everything runs in the workers.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import kornia
import kornia.augmentation as K
import torch
from torch.utils.data import BatchSampler, default_collate
from torchvision.io import decode_image

from benchmarks import workloads as work
from benchmarks.peers.upload import in_workers_for
from gpuaug.bench.loaders import Mapped, in_workers
from gpuaug.bench.workloads import (
    MEAN,
    PHOTO_DEGREES,
    STD,
    Case,
    CyclicSampler,
    Epochs,
    centre_window,
    epochs_of,
    random_window,
)


def with_kornia(case: Case, device: str) -> Epochs:
    """From files. For a GPU the workers only decode and bring images to one size."""
    dataset = Mapped(case.samples, functools.partial(_read_and_fit, case.workload, case.size))
    modules = _modules(case)
    if device == "cpu":
        return in_workers(case, dataset, collate_fn=functools.partial(_finish, modules))
    epochs, modules = in_workers_for(device, case, dataset), modules.to(device)
    return lambda batches: (_augment(modules, *batch) for batch in epochs(batches))


def on_decoded_pixels(case: Case, device: str) -> Epochs:
    """From uint8 images that are on the device already."""
    samples = [[part.to(device) for part in _read(*files)] for files in case.samples]
    sampler, modules = CyclicSampler(len(samples)), _modules(case).to(device)
    indices = epochs_of(BatchSampler(sampler, case.batch_size, False), sampler, case.batch_size)

    def epoch(batches: int) -> Iterator[Sequence[torch.Tensor]]:
        for batch in indices(batches):
            yield _finish(
                modules, [_fit(case.workload, case.size, *samples[index]) for index in batch]
            )

    return epoch


def _modules(case: Case) -> K.AugmentationSequential:
    steps, keys = [], ["input"]
    if case.workload == "streets":
        turn = K.RandomAffine(work.STREET_DEGREES, scale=work.STREET_ZOOM, p=1)
        steps, keys = [turn, K.RandomCrop(case.size), K.RandomHorizontalFlip()], ["input", "mask"]
    elif case.workload != "eval":
        steps = [K.RandomRotation(PHOTO_DEGREES, p=1), K.RandomHorizontalFlip()]
    # In levels, which spares a pass that only divides by 255.
    normalize = K.Normalize(255 * torch.tensor(MEAN), 255 * torch.tensor(STD))
    return K.AugmentationSequential(*steps, normalize, data_keys=keys)


def _read(image: str, mask: str | None = None) -> list[torch.Tensor]:
    return [decode_image(image, "RGB"), *([decode_image(mask)] if mask else [])]


def _read_and_fit(workload: str, size: tuple[int, int], *files: str) -> Sequence[torch.Tensor]:
    return _fit(workload, size, *_read(*files))


def _fit(
    workload: str, size: tuple[int, int], image: torch.Tensor, *mask: torch.Tensor
) -> Sequence[torch.Tensor]:
    _, height, width = image.shape
    if workload == "streets":
        return image, *mask
    if workload == "eval":
        image = kornia.geometry.resize(image.float(), work.eval_size(height, width))
        return (image[:, *centre_window(image.shape[1:], size)],)
    return (kornia.geometry.resize(image[:, *random_window(height, width)].float(), size),)


def _finish(modules: Any, samples: list[Any]) -> Sequence[torch.Tensor]:
    return _augment(modules, *default_collate(samples))


@torch.no_grad()
def _augment(modules: Any, images: Any, masks: Any = None) -> Sequence[torch.Tensor]:
    if masks is None:
        return (modules(images.float()),)
    images, masks = modules(images.float(), masks.float())
    return images, masks[:, 0].long()
