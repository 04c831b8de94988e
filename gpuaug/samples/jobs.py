"""A leaf's pixels, with the program that a backend is to run on them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from gpuaug._errors import BadSample, Misuse
from gpuaug.plan.colour import Colour
from gpuaug.plan.fuse import Units, fuse_image, fuse_map, peak_of
from gpuaug.plan.ops import Cast, Op
from gpuaug.plan.patching import coarsest_reduction, on_patch
from gpuaug.plan.program import Program, Resample
from gpuaug.samples.leaves import Depth, Image, Mask, check_label_fits
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Track
from gpuaug.storage.types import Opened, Patch, Window


class Job:
    """One output to render: (program.channels, *program.size) of `dtype`.

    Jobs of one batch with equal `column` are stacked if their shapes allow; None means never.
    The backend sets `batch` to a (B, C, H, W) tensor and `row` to this job's place in it.
    """

    __slots__ = ("batch", "column", "dtype", "name", "origin", "program", "row", "source")
    batch: torch.Tensor
    row: int
    origin: tuple[np.dtype, Sequence[Op]]
    """For an image: its stored type, and the operations that `program` was fused from."""

    def __init__(
        self, source: Opened, program: Program, dtype: torch.dtype, column: Hashable = None
    ) -> None:
        self.source, self.name = source, source.name
        self.program, self.dtype, self.column = program, dtype, column

    @property
    def first(self) -> Resample:
        step = self.program.steps[0]
        assert isinstance(step, Resample)
        return step

    def load(self) -> tuple[Any, Resample]:
        """Decode on the host what the first pass needs, and let go of the file's bytes.

        Returns HWC pixels with contiguous rows (a tensor, from the device cache), and the first
        pass with its window counted in those pixels.
        """
        step = self.first
        patch = self.source.patch(step.window, coarsest_reduction(step))
        pixels = patch.pixels
        del self.source
        if self.program.labels and (self.dtype != torch.int64 or pixels.dtype.itemsize == 4):
            self._check_labels(pixels, patch.id_range)
        return pixels, on_patch(step, (pixels.shape[0], pixels.shape[1]), *patch[1:5])

    def value_steps(self) -> tuple[tuple[tuple[float, ...], tuple[float, ...]], ...]:
        """Each (scale, offset) that took an image from [0, 1] to the values it is rendered in."""
        if self.program.peak or self.dtype == torch.uint8:
            return ()
        stored, ops = self.origin
        peak = peak_of(stored)
        steps = [Colour((peak or 1,))]
        for op in ops:
            if type(op) is Cast:
                steps += [Colour(((op.peak or 1) / (peak or 1),))] * op.scale
                peak = op.peak
            elif type(op) is Colour:
                steps += [op] * (min(op.scale) > 0)  # An inversion is part of the picture.
                peak = None
        return tuple((tuple(map(float, s.scale)), tuple(map(float, s.offset))) for s in steps)

    def _check_labels(self, pixels: Any, id_range: tuple[int, int] | None) -> None:
        if self.dtype.is_floating_point:
            return
        if (
            (pixels.dtype.kind == "f")
            if isinstance(pixels, np.ndarray)
            else pixels.is_floating_point()
        ):
            raise Misuse(
                "the mask holds fractions, which are no ids. Give Mask a threshold or a float "
                "dtype, or use gpuaug.Depth.",
                self.name,
            )
        if pixels.dtype.itemsize > 1 or self.dtype == torch.bool:
            for extreme in id_range or (int(pixels.min()), int(pixels.max())):
                check_label_fits(extreme, self.dtype, "the id")


def make_job(track: Track, dtype: torch.dtype, units: Units, column: Hashable = None) -> Job:
    """`dtype` and `units` are for images; the other leaves have their own."""
    leaf, opened, start, ops, _ = track
    assert opened is not None
    if isinstance(leaf, Image):
        program = fuse_image(ops, start, opened.channels, opened.dtype, units)
        job = Job(opened, program, dtype, column)
        job.origin = opened.dtype, ops
        return job
    if isinstance(leaf, Mask):
        program = fuse_map(ops, start, 1, leaf._fill, labels=True)
        for step in program.steps:
            for border in getattr(step, "borders", ()):
                check_label_fits(border.fill[0], leaf._dtype, "fill")
        return Job(opened, program, leaf._dtype, column)
    if isinstance(leaf, Depth):
        if opened.channels != 1:
            raise BadSample(
                f"a depth map has one channel, but this has {opened.channels}. Decode its "
                "colours to distances first, or load it as a gpuaug.Image.",
                opened.name,
            )
        return Job(opened, fuse_map(ops, start, 1, leaf._fill, False), torch.float32, column)
    return Job(opened, fuse_map(ops, start, opened.channels, 0, labels=True), torch.uint8)


def share_decoding(jobs: list[Job]) -> None:
    """Have the jobs of one sample that read the same file decode it once."""
    by_source: dict[int, list[Job]] = {}
    for job in jobs:
        by_source.setdefault(id(job.source), []).append(job)
    for sharers in by_source.values():
        if len(sharers) > 1 and not isinstance(sharers[0].source, InMemory):
            shared = _DecodedOnce(sharers[0].source, [job.first for job in sharers])
            for job in sharers:
                job.source = shared


class _DecodedOnce:
    encoded: bytes | None = None

    def __init__(self, opened: Opened, passes: list[Resample]) -> None:
        self.name, self.header = opened.name, opened.header
        self.channels, self.dtype = opened.channels, opened.dtype
        lefts, tops, rights, bottoms = zip(*(step.window for step in passes), strict=True)
        self._window = min(lefts), min(tops), max(rights), max(bottoms)
        self._reduce = min(map(coarsest_reduction, passes))
        self._opened = opened
        self._patch: Patch | None = None

    def patch(self, window: Window | None = None, reduce: int = 1) -> Patch:
        if self._patch is None:
            self._patch = self._opened.patch(self._window, self._reduce)
        return self._patch
