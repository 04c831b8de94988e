"""What the loader asks of a backend, and the tensors that a backend writes its results to."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpuaug.plan.passes import Passes
from gpuaug.plan.rows import groups, picked
from gpuaug.samples.jobs import Job


class BatchWork(Protocol):
    """One batch on its way through a backend. Several batches may be under way at once.

    Each row's output, or else its failure, ends up in its job's `results`.
    """

    def add(self, job: Job) -> None:
        """Take a run of rows. It is called from many threads at once, in any order."""

    def finish(self) -> None:
        """Run what is pending, from one of the loader's threads, after the `add` calls."""

    def hand_over(self) -> None:
        """On the iterating thread: make the outputs safe to use on its current stream.

        A device that takes work from one thread only gets all of it here.
        """


class Backend(Protocol):
    name: str
    device: torch.device
    waiting_threads: int
    """How many of the loader's threads it keeps waiting, on top of one per core."""
    notes: list[str]
    """Why this backend was chosen and why anything fell back, for `loader.explain()`."""

    def begin(self) -> BatchWork: ...

    def route(self, job: Job) -> list[tuple[str, str]]:
        """(stage, what runs it) for a job of one row, such as ("decode", "nvJPEG in DALI")."""

    def close(self) -> None:
        """Release pipelines and buffers. Safe twice, and `begin` still works afterwards."""


def stages_of(job: Job) -> Iterator[str]:
    """What the first row goes through after decoding."""
    programs = job.programs
    for then in programs.passes[0, : programs.counts[0]].then.tolist():
        yield "resample"
        if then >= 0:
            yield type(programs.steps[int(then)]).__name__


Allocator = Callable[[tuple[int, ...], torch.dtype], Tensor]


class Outputs:
    """Gives the like rows of a column one tensor, and any other row one of its own."""

    def __init__(self, empty: Allocator, memory_format: torch.memory_format) -> None:
        self._empty, self._memory_format = empty, memory_format
        self.tensors: list[Tensor] = []
        self._columns: dict[Hashable, Tensor] = {}
        self._lock = threading.Lock()

    def place(self, job: Job) -> Job:
        """Give each row its holder in the job's results. Returns those that have any pixels."""
        shapes, holders = job.programs.shapes, job.results.column(job.column)
        if job.column not in self._columns and job.stacks and (shapes == shapes[0]).all():
            with self._lock:
                if job.column not in self._columns:
                    self._columns[job.column] = self._new(job.results.size, shapes[0], job)
        batch = self._columns.get(job.column)
        usual = batch.shape[1:] if batch is not None and batch.dtype == job.dtype else -1
        fits = (shapes == usual).all(1).tolist()
        for position, row in enumerate(job.rows.tolist()):
            holders[row] = batch if fits[position] else self._new(1, shapes[position], job)
        return job if job.stacks else job.take(job.programs.first.inputs > 0)

    def _new(self, rows: int, sides: np.ndarray, job: Job) -> Tensor:
        shape = sides.tolist()
        if self._memory_format == torch.channels_last and not job.programs.labels:
            batch = self._empty((rows, *shape[1:], shape[0]), job.dtype).permute(0, 3, 1, 2)
        else:
            batch = self._empty((rows, *shape), job.dtype)
        self.tensors.append(batch)
        return batch


def holders_of(job: Job, rows: np.ndarray) -> list[Tensor]:
    return picked(job.results.column(job.column), rows)


def aim(passes: Passes, holders: list[Tensor], rows: np.ndarray) -> None:
    """Point each pass at its row's place in its holder."""
    for at in map(np.array, groups(map(id, holders)).values()):
        holder = holders[at[0]]
        sample, *strides = (stride * holder.itemsize for stride in holder.stride())
        passes.write_to(at, holder.data_ptr() + rows[at] % len(holder) * sample, strides)


def write(job: Job, rows: np.ndarray, results: Tensor) -> None:
    """Store the (B, C, H, W) results of a job's `rows` in their places."""
    if results.is_floating_point() and not job.dtype.is_floating_point:
        results = results.round()
        if job.dtype != torch.bool:
            results.clamp_(torch.iinfo(job.dtype).min, torch.iinfo(job.dtype).max)
    holders = holders_of(job, rows)
    is_apart = (np.diff(rows) != 1) | (np.diff(list(map(id, holders))) != 0)
    for start, stop in pairwise([0, *(is_apart.nonzero()[0] + 1).tolist(), len(rows)]):
        holder, count = holders[start], stop - start
        holder.narrow(0, int(rows[start]) % len(holder), count).copy_(
            results.narrow(0, start, count)
        )
