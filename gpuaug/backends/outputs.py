"""The tensors that a batch's results are written to."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from gpuaug.plan.program import Resample, Step
from gpuaug.samples.jobs import Job


class Task(NamedTuple):
    """A job of the sample in `row`, its HWC `pixels`, and the steps that are left to run.

    The pixels are an array on the host, a tensor on the device, or None while still encoded.
    """

    row: int
    job: Job
    pixels: Any
    first: Resample

    @property
    def later(self) -> tuple[Step, ...]:
        return self.job.program.steps[1:]

    def cut(self) -> Any:
        left, top, right, bottom = self.first.window
        return self.pixels[top:bottom, left:right]


class Outputs:
    """Gives a column of like jobs one tensor in row order, and any other job one of its own."""

    def __init__(self, rows: int, device: torch.device, memory_format: torch.memory_format) -> None:
        self.rows, self.device, self.memory_format = rows, device, memory_format
        self.tensors: list[torch.Tensor] = []
        self._columns: dict[Hashable, torch.Tensor] = {}
        self._lock = threading.Lock()

    def place(self, tasks: Sequence[Task]) -> None:
        """Set each job's `batch` and `row`."""
        kinds: dict[tuple[Hashable, tuple[int, ...], torch.dtype], list[Task]] = {}
        for task in tasks:
            job = task.job
            shape: tuple[int, ...] = (job.program.channels, *job.program.size)
            kinds.setdefault((job.column, shape, job.dtype), []).append(task)
        columns = [column for column, _, _ in kinds]
        for (column, shape, dtype), alike in kinds.items():
            with self._lock:
                if column is not None and column not in self._columns and columns.count(column) < 2:
                    self._columns[column] = self._empty(self.rows, alike[0].job)
            batch = self._columns.get(column)
            if batch is not None and batch.shape[1:] == shape and batch.dtype == dtype:
                for row, job, _, _ in alike:
                    job.batch, job.row = batch, row
            else:
                for task in alike:
                    task.job.batch, task.job.row = self._empty(1, task.job), 0

    def _empty(self, rows: int, job: Job) -> torch.Tensor:
        shape = (rows, job.program.channels, *job.program.size)
        layout = torch.contiguous_format if job.program.labels else self.memory_format
        batch = torch.empty(shape, dtype=job.dtype, device=self.device, memory_format=layout)
        self.tensors.append(batch)
        return batch


def write(jobs: Sequence[Job], results: torch.Tensor) -> None:
    """Store (B, C, H, W) results, of jobs with one dtype, in the jobs' places."""
    dtype = jobs[0].dtype
    if results.is_floating_point() and not dtype.is_floating_point:
        results = results.round()
        if dtype != torch.bool:
            results.clamp_(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    for start, stop in _neighbours(jobs):
        job = jobs[start]
        job.batch.narrow(0, job.row, stop - start).copy_(results.narrow(0, start, stop - start))


def _neighbours(jobs: Sequence[Job]) -> Iterator[tuple[int, int]]:
    """The runs of jobs whose places follow one another."""
    start = 0
    for at in range(1, len(jobs)):
        if jobs[at].batch is not jobs[start].batch or jobs[at].row != jobs[at - 1].row + 1:
            yield start, at
            start = at
    yield start, len(jobs)
