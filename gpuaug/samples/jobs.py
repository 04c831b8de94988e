"""A column of pictures, with the programs that a backend is to run on them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from time import perf_counter
from typing import Any

import numpy as np
import torch
from numpy import ndarray

from gpuaug._errors import Misuse
from gpuaug.codecs.types import Opened, Patch, Window
from gpuaug.device import download
from gpuaug.plan.passes import Programs, coarsest_reductions, fit_to_patches
from gpuaug.plan.rows import groups, picked
from gpuaug.samples.sources import InMemory
from gpuaug.samples.tracks import Track
from gpuaug.storage.opened import DecodedOnce

_ID_RANGES = {torch.bool: (0, 1)} | {
    dtype: (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for dtype in (torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint8)
}


class Results:
    """What has become of each row of a batch. Threads fill in different rows, with no lock."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.failures: dict[int, Exception] = {}
        self.decode_seconds = np.zeros(size)
        self.value_steps: dict[Hashable, list[Any]] = {}
        self._columns: dict[Hashable, list[Any]] = {}

    def column(self, key: Hashable) -> list[Any]:
        """Each row's value. For pixels, it is the (B, C, H, W) tensor that holds the row's."""
        return self._columns.get(key) or self._columns.setdefault(key, [None] * self.size)

    def clear(self) -> None:
        self._columns.clear()

    def picture(self, key: Hashable, row: int) -> torch.Tensor:
        """A tensor has the whole batch's rows, or else only this one."""
        holder = self._columns[key][row]
        return holder[row % len(holder)]


@dataclass(slots=True)
class Job:
    """Outputs to render, as `dtype`, for `rows` of a batch.

    `sources` are opened files or, after `load`, HWC pixels with contiguous rows: arrays, or
    tensors from the device cache. The outputs of a column that `stacks` share one tensor if their
    shapes allow.
    """

    programs: Programs
    sources: list[Any]
    rows: ndarray
    dtype: torch.dtype
    results: Results
    column: Hashable = None
    stacks: bool = True

    @classmethod
    def of(cls, programs: Programs, track: Track, dtype: torch.dtype, results: Results) -> Job:
        return cls(programs, list(track.sources), np.arange(len(track.sources)), dtype, results)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_loaded(self) -> bool:
        return isinstance(self.sources[0], ndarray | torch.Tensor)

    def take(self, positions: ndarray) -> Job:
        positions = positions.nonzero()[0] if positions.dtype == bool else positions
        own = self.programs.take(positions), picked(self.sources, positions), self.rows[positions]
        return Job(*own, self.dtype, self.results, self.column, self.stacks)

    @classmethod
    def joined(cls, jobs: Sequence[Job]) -> Job:
        """Jobs of one column and type as one, in the order of their rows."""
        first = jobs[0]
        if len(jobs) == 1:
            return first
        programs = Programs.joined([job.programs for job in jobs])
        sources = list(chain.from_iterable(job.sources for job in jobs))
        rows = np.concatenate([job.rows for job in jobs])
        job = cls(programs, sources, rows, first.dtype, first.results, first.column, first.stacks)
        return job.take(rows.argsort())

    def wanted(self) -> list[tuple[Window, int]]:
        """The part of each source that is read, and by how much a decoder may shrink it."""
        first = self.programs.first
        windows: Any = zip(*first.window.reshape(-1, 4).T.astype(int).tolist(), strict=True)
        return list(zip(windows, coarsest_reductions(first).tolist(), strict=True))

    def load(self) -> Job:
        """Decode on the host what the first passes need. Rows that fail are noted and left out."""
        pixels, placings, kept = [], list[float](), []
        times, labels = [perf_counter()], self.programs.labels
        for position, (source, part) in enumerate(zip(self.sources, self.wanted(), strict=True)):
            try:
                patch = source.patch(*part)
                if labels:
                    _check_labels(patch, self.dtype, source.name)
                pixels.append(patch.pixels)
                placings += patch[1:5]
                kept.append(position)
            except Exception as error:
                self.results.failures.setdefault(int(self.rows[position]), error)
            times.append(perf_counter())
        self.results.decode_seconds[self.rows] += np.diff(times)
        loaded = self.take(np.array(kept, int))
        loaded.sources = pixels
        sizes = (picture.shape[:2] for picture in pixels)
        fit_to_patches(loaded.programs.first, np.reshape(placings, (-1, 4)), sizes, labels)
        return loaded

    def render_now(self) -> list[torch.Tensor]:
        """Each row's (C, H, W) output, computed on the CPU by this thread."""
        # The one call from this layer to those above it: a leaf's pixels take a backend.
        from gpuaug.backends.cpu import render_alone

        render_alone(replace(self, sources=list(map(_OnHost, self.sources))))
        if failures := self.results.failures:
            raise failures.pop(min(failures))
        return [self.results.picture(self.column, row) for row in self.rows.tolist()]


class _OnHost:
    """A source whose pixels are fetched from the device cache, if that is where they lie."""

    def __init__(self, source: Opened) -> None:
        self._source, self.name = source, source.name

    def patch(self, window: Window, reduce: int) -> Patch:
        patch = self._source.patch(window, reduce)
        is_on_host = isinstance(patch.pixels, ndarray)
        return patch if is_on_host else patch._replace(pixels=download(patch.pixels))


def check_label_fits(value: float, dtype: torch.dtype, what: str) -> None:
    ids = _ID_RANGES.get(dtype)
    if ids and (value % 1 or not ids[0] <= value <= ids[1]):
        raise Misuse(f"{what} {value} does not fit a mask of {dtype}. Give Mask a wider dtype.")


def _check_labels(patch: Patch, dtype: torch.dtype, name: str) -> None:
    pixels = patch.pixels
    if dtype.is_floating_point or (dtype == torch.int64 and pixels.dtype.itemsize != 4):
        return
    if pixels.dtype.kind == "f" if isinstance(pixels, ndarray) else pixels.is_floating_point():
        raise Misuse(
            "the mask holds fractions, which are no ids. Give Mask a threshold or a float dtype, "
            "or use gpuaug.Depth.",
            name,
        )
    if pixels.dtype.itemsize > 1 or dtype == torch.bool:
        for extreme in patch.id_range or (int(pixels.min()), int(pixels.max())):
            check_label_fits(extreme, dtype, "the id")


def share_decoding(jobs: list[Job]) -> None:
    """Have jobs for the same rows decode once each file that several of them read."""
    wanted: list[Any] = []
    for position, sources in enumerate(zip(*(job.sources for job in jobs), strict=True)):
        for sharers in groups(map(id, sources)).values():
            if len(sharers) > 1 and not isinstance(source := sources[sharers[0]], InMemory):
                wanted = wanted or [job.wanted() for job in jobs]
                windows, reductions = zip(*(wanted[s][position] for s in sharers), strict=True)
                lefts, tops, rights, bottoms = zip(*windows, strict=True)
                window = min(lefts), min(tops), max(rights), max(bottoms)
                shared = DecodedOnce(source, window, min(reductions))
                for sharer in sharers:
                    jobs[sharer].sources[position] = shared
