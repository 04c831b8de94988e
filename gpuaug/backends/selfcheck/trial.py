"""What the self-check's pictures are made of, how a backend renders them, and how they compare."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from gpuaug.backends.base import Backend
from gpuaug.codecs.types import Reading
from gpuaug.plan.fuse import fuse_images, fuse_maps
from gpuaug.plan.geometry import Size
from gpuaug.plan.ops import Colour, Op
from gpuaug.samples.jobs import Job, Results
from gpuaug.storage.opened import EncodedImage

# What backends are promised to agree within.
_MEAN_LEVELS, _MASK_SHARE = 2.0, 0.995
_BUSY = ("out of memory", "busy or unavailable", "cudaerrormemoryallocation")
_NORMALIZE = Colour((1 / 58, 1 / 57, 1 / 56), (-2.1, -2.0, -1.8))

Picture = tuple[str, torch.Tensor]
"""What an output is of, and its pixels."""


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


def job_of(
    files: Sequence[tuple[str, bytes]],
    ops: Sequence[Op],
    results: Results,
    column: str,
    labels: bool,
) -> Job:
    """Named files, each of which takes all of `ops`."""
    sources = [EncodedImage(*file, Reading("labels" if labels else "RGB")) for file in files]
    sizes = np.array([source.header[1:3] for source in sources])
    rows, ones = np.arange(len(files)), np.ones(len(files), int)
    if labels:
        programs = fuse_maps([(rows, op) for op in ops], sizes, ones, 255, labels)
    else:
        programs = fuse_images(
            [(rows, op) for op in (*ops, _NORMALIZE)], sizes, 3 * ones, 255 * ones
        )
    return Job(programs, sources, rows, torch.int64 if labels else torch.float32, results, column)


def render(backend: Backend, jobs: Sequence[Job]) -> list[Picture]:
    """Put one batch through a backend, as the loader does."""
    work, results = backend.begin(), jobs[0].results
    for job in jobs:
        work.add(job.take(job.rows))
    work.finish()
    work.hand_over()
    for problem in results.failures.values():
        raise problem
    if backend.notes:  # It fell back, so what was to be checked did not run.
        raise Mismatch(backend.notes[0])
    return [
        (f"{source.name}, {job.column},", results.picture(job.column, row))
        for job in jobs
        for row, source in enumerate(job.sources)
    ]


def difference(found: Picture, expected: Picture) -> float:
    """In levels of 255, or raises `Mismatch`."""
    what, ours, theirs = found[0], found[1].cpu(), expected[1]
    if not ours.is_floating_point():
        share = (ours == theirs).float().mean().item()
        if share < _MASK_SHARE:
            raise Mismatch(f"{what} has only {share:.1%} of the CPU's ids")
        return 0.0
    levels = (ours - theirs).abs().mean().item() / min(_NORMALIZE.scale)
    if not levels <= _MEAN_LEVELS:
        raise Mismatch(f"{what} is a mean of {levels:.1f}/255 from the CPU's result")
    return levels
