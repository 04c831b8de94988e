"""The host's side of the Triton kernels: which passes and steps they take, and their launches."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from gpuaug.backends.base import aim, holders_of
from gpuaug.backends.triton import records
from gpuaug.device import MOST_GRID_ROWS, launching, upload_all
from gpuaug.plan.geometry import fixed
from gpuaug.plan.passes import (
    BICUBIC,
    BILINEAR,
    FILTER,
    HEIGHT,
    LANCZOS,
    ORIGIN,
    SOURCE,
    TARGET,
    TRIANGLE,
    WIDTH,
    WINDOW,
    WRAP,
    Passes,
)
from gpuaug.plan.rows import groups, picked, take
from gpuaug.plan.steps import noise
from gpuaug.samples.jobs import Job

IMAGE_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.uint8)
LABEL_TYPES = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.float32)
STORED_TYPES = (*LABEL_TYPES[1:], torch.int8, torch.uint16, torch.float16)
TILE, TILE_WIDTH, BLOCK = 256, 32, 1024

# One thread reads a pixel's whole footprint, so a huge shrink is better done in two passes.
_LARGEST_SHRINK = 32
_TABLE_TYPES = np.dtype(np.int64), np.dtype(np.float32)


class LaunchFailed(RuntimeError):
    """Each kernel is compiled at its first use, by tools that may fail."""


def takes_passes(job: Job, passes: Passes, stored: Sequence[Any]) -> ndarray:
    """Which of a job's passes a kernel can run, on pictures of the types `stored`."""
    types = (*STORED_TYPES, torch.int64) if job.programs.labels else STORED_TYPES
    fits = np.array([dtype in types for dtype in stored]) & (len(job) <= MOST_GRID_ROWS)
    fits &= (passes.edge != WRAP) & (passes.sampling != BICUBIC) & (passes.filter <= LANCZOS)
    # A middle cannot be clamped between two filters joined into one.
    fits &= ~passes.overshoots() | (passes.sampling != BILINEAR)
    fits &= abs(passes.step).max(1) <= _LARGEST_SHRINK
    if job.programs.labels:
        return fits & (job.dtype in LABEL_TYPES)
    return fits & _is_usual(passes.inputs) & _is_usual(passes.outputs) & (job.dtype in IMAGE_TYPES)


def step_records(job: Job, passes: Passes) -> tuple[ndarray, ndarray]:
    """Which passes are followed by a step that a kernel can run, and those steps' records."""
    table, fits = np.zeros((len(passes), records.LENGTH)), np.zeros(len(passes), bool)
    kinds = zip(passes.then.astype(int).tolist(), passes.outputs.astype(int).tolist(), strict=True)
    for (then, inputs), at in groups(kinds).items():
        if then >= 0 and inputs in (1, 3) and len(job) <= MOST_GRID_ROWS:
            step = take(job.programs.steps[then], passes.then_row[at].astype(int))
            if (record := records.record_of(step, len(at), inputs)) is not None:
                table[at, records.CODE :], fits[at] = record, True
                table[at, TARGET + HEIGHT : TARGET + WIDTH + 1] = passes.size[at]
                table[at, TARGET + WIDTH + 1] = step.channels_after(inputs)
    return fits, table[fits]


def _is_usual(channels: ndarray) -> ndarray:
    return (channels == 1) | (channels == 3)


class Round:
    """One pass of a job's rows, and the steps after it: one upload, and a launch for each kernel.

    A picture that is taken is replaced at once, in `pictures`, by memory that `launch` fills.
    """

    def __init__(self, job: Job, stage: int, pictures: list[Tensor]) -> None:
        self._job, self._stage, self._pictures = job, stage, pictures
        self._device = pictures[0].device
        self._launches: list[tuple[str, int, tuple[Any, ...], ndarray]] = []
        self._tables: list[ndarray] = []
        self._quantiles: list[ndarray] = []
        # Until the launch, the allocator must not give their memory to another tensor.
        self._held: list[Tensor] = []

    def add_passes(self, at: ndarray) -> ndarray:
        """Returns those of the positions `at` that no kernel takes."""
        job, stored = self._job, [picture.dtype for picture in picked(self._pictures, at)]
        passes = job.programs.passes[at, self._stage]
        fits = takes_passes(job, passes, stored)
        traits = np.column_stack([passes.inputs, passes.outputs, passes.filter.clip(TRIANGLE)])
        kinds = zip(fits.tolist(), stored, *traits.astype(int).T.tolist(), strict=True)
        for (is_taken, dtype, inputs, outputs, radius), alike in groups(kinds).items():
            if is_taken and job.programs.labels:
                self._add_passes("kernels.labels", at[alike], passes[alike], dtype)
            elif is_taken:
                variant = dtype, inputs, outputs, radius
                self._add_passes("kernels.images", at[alike], passes[alike], *variant)
        return at[~fits]

    def _add_passes(self, kernel: str, at: ndarray, passes: Passes, *variant: Any) -> None:
        job, values = self._job, passes.values
        values[:, SOURCE:TARGET] = _described(picked(self._pictures, at))
        limits = values[:, [SOURCE + WIDTH, SOURCE + HEIGHT]]
        # The kernels trust these numbers with raw memory.
        assert ((passes.window[:, 0] >= 0) & (passes.window[:, 1] <= limits)).all()
        aim(passes, holders_of(job, job.rows[at]), job.rows[at])
        passes.then = goes_on = job.programs.counts[at] > self._stage + 1
        if goes_on.any():
            between = job.dtype if job.programs.labels else torch.float32
            values[goes_on, TARGET:WINDOW] = self._renew(at[goes_on], values[goes_on], between)
        whole = Passes(values.copy(), passes.room)
        for coordinates in (whole.values[:, ORIGIN:FILTER], *whole.borders[:2]):
            coordinates[...] = fixed(coordinates)
        self._add(kernel, self._add_table(whole.values, values), job.dtype, *variant, TILE)

    def add_steps(self, at: ndarray) -> ndarray:
        """Returns those of the positions `at` whose steps no kernel takes."""
        fits, table = step_records(self._job, self._job.programs.passes[at, self._stage])
        if len(taken := at[fits]):
            found = torch.empty(
                len(taken), records.STATISTICS, dtype=torch.float32, device=self._device
            )
            if (is_blur := table[:, records.CODE] == records.BLUR).any():
                halves = self._pointed(taken[is_blur], records.first_halves(table[is_blur]))
                self._add("steps.steps", self._add_table(halves, halves), found, None, TILE)
            number = self._add_table(self._pointed(taken, table), table)
            if records.need_statistics(table):
                self._add("steps.statistics", number, found, BLOCK)
            self._add("steps.steps", number, found, None, TILE)
            self._quantiles = [noise.quantiles()] * records.need_quantiles(table)
        return at[~fits]

    def _pointed(self, at: ndarray, table: ndarray) -> ndarray:
        table[:, SOURCE:TARGET] = _described(picked(self._pictures, at))
        table[:, TARGET:WINDOW] = self._renew(at, table, torch.float32)
        return table

    def _renew(self, at: ndarray, table: ndarray, dtype: torch.dtype) -> ndarray:
        """Give the positions `at` new pictures, of their targets' shapes, and describe those."""
        self._held += picked(self._pictures, at)
        shapes = table[:, TARGET + HEIGHT : TARGET + WIDTH + 2].astype(int)
        sizes = shapes.prod(1)
        memory = torch.empty(int(sizes.sum()), dtype=dtype, device=self._device)
        places = zip(at.tolist(), shapes.tolist(), (sizes.cumsum() - sizes).tolist(), strict=True)
        for position, (height, width, channels), start in places:
            strides = width, 1, height * width
            self._pictures[position] = memory.as_strided((height, width, channels), strides, start)
        return _described(picked(self._pictures, at))

    def _add_table(self, whole: ndarray, real: ndarray) -> int:
        self._tables += np.nan_to_num(whole).clip(-(2.0**63), 2.0**62), real
        return len(self._tables) - 2

    def _add(self, kernel: str, table: int, *arguments: Any) -> None:
        sizes = self._tables[table][:, TARGET + HEIGHT : TARGET + WIDTH + 1]
        self._launches.append((kernel, table, arguments, sizes))

    def launch(self) -> None:
        if not self._launches:
            return
        dtypes = [*_TABLE_TYPES * (len(self._tables) // 2), *(q.dtype for q in self._quantiles)]
        tables = upload_all([*self._tables, *self._quantiles], self._device, dtypes)
        for kernel, number, arguments, sizes in self._launches:
            tiles = int(np.ceil(sizes / (TILE // TILE_WIDTH, TILE_WIDTH)).prod(1).max())
            grid = 1 if kernel == "steps.statistics" else tiles, len(sizes)
            # None stands for the quantiles. Where they are not sent, they are not read either.
            given = (tables[-1] if argument is None else argument for argument in arguments)
            whole, real = tables[number : number + 2]
            try:
                _launch(kernel, grid, whole, real, whole.shape[1], *given)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                raise LaunchFailed(error) from error


def _described(pictures: Sequence[Tensor]) -> ndarray:
    """Each HWC picture's address, shape and strides in bytes. All have one type."""
    described = np.array([(each.data_ptr(), *each.shape, *each.stride()) for each in pictures])
    described[:, 4:] *= pictures[0].itemsize
    return described


def in_tritons_terms(argument: Any) -> Any:
    import triton.language as tl

    is_type = isinstance(argument, torch.dtype)
    return getattr(tl, str(argument).removeprefix("torch.")) if is_type else argument


def _launch(kernel: str, grid: tuple[int, int], *arguments: Any) -> None:
    module, name = kernel.split(".")
    function = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    with launching:
        function[grid](*map(in_tritons_terms, arguments))
