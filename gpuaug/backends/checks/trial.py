"""What the self-check's pictures are made of, how a backend renders them, and how they compare."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from gpuaug.backends.base import Backend
from gpuaug.plan.colour import Colour
from gpuaug.plan.fuse import fuse_image, fuse_map
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Op
from gpuaug.samples.jobs import Job
from gpuaug.storage.opened import EncodedImage
from gpuaug.storage.types import Reading

# What backends are promised to agree within.
_MEAN_LEVELS, _MASK_SHARE = 2.0, 0.995
_BUSY = ("out of memory", "busy or unavailable", "cudaerrormemoryallocation")
_NORMALIZE = Colour((1 / 58, 1 / 57, 1 / 56), (-2.1, -2.0, -1.8))


class Mismatch(Exception):
    """A path ran, but gave another picture than the CPU."""


def is_busy(error: Exception) -> bool:
    """Whether the error tells of other programs on the card, rather than of the path."""
    return any(words in str(error).lower() for words in _BUSY)


def waves(size: Size) -> np.ndarray:
    """HWC levels, with waves short enough to show a shift of half a pixel."""
    y, x = (at.astype(np.float32) for at in np.ogrid[: size[0], : size[1]])
    light = 128 + 40 * np.sin(x / 3) + 40 * np.cos(y / 4)
    return np.stack([light + 40 * np.sin((x + 2 * y) / 30 + 2 * c) for c in range(3)], axis=2)


def encode(levels: np.ndarray, mode: str, format: str, **options: Any) -> bytes:
    picture, file = PIL.Image.fromarray(levels.clip(0, 255).astype(np.uint8)), io.BytesIO()
    picture.convert(mode).save(file, format, **options)
    return file.getvalue()


def image_job(name: str, data: bytes, ops: Sequence[Op], column: str) -> Job:
    image = EncodedImage(name, data, Reading("RGB"))
    size = image.header.height, image.header.width
    return Job(image, fuse_image([*ops, _NORMALIZE], size, 3, image.dtype), torch.float32, column)


def mask_job(name: str, data: bytes, ops: Sequence[Op], column: str) -> Job:
    ids = EncodedImage(name, data, Reading("labels"))
    size = ids.header.height, ids.header.width
    return Job(ids, fuse_map(ops, size, 1, 255, True), torch.int64, f"{column} mask")


def render(backend: Backend, samples: Sequence[Sequence[Job]]) -> list[Job]:
    """Put one batch through a backend, as the loader does."""
    work = backend.begin(len(samples))
    for row, jobs in enumerate(samples):
        work.add(row, jobs)
    work.finish()
    for problem in work.hand_over().values():
        raise problem
    if backend.notes:  # It fell back, so what was to be checked did not run.
        raise Mismatch(backend.notes[0])
    return [job for jobs in samples for job in jobs]


def difference(found: Job, expected: Job) -> float:
    """In levels of 255, or raises `Mismatch`."""
    ours, theirs = (job.batch[job.row].cpu() for job in (found, expected))
    what = f"{found.name}, {found.column},"
    if found.program.labels:
        share = (ours == theirs).float().mean().item()
        if share < _MASK_SHARE:
            raise Mismatch(f"{what} has only {share:.1%} of the CPU's ids")
        return 0.0
    levels = (ours - theirs).abs().mean().item() / min(_NORMALIZE.scale)
    if not levels <= _MEAN_LEVELS:
        raise Mismatch(f"{what} is a mean of {levels:.1f}/255 from the CPU's result")
    return levels
