"""What the loader asks of a backend, and what backends share: outputs, and running in parts."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpuaug.device import DeviceStream, takes_any_thread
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


class Runner(Protocol):
    """What a backend does with the jobs that `PartedWork` collects."""

    device: torch.device
    memory_format: torch.memory_format
    stream: DeviceStream
    part_bytes: int

    def prepare(self, job: Job) -> list[Job]:
        """The host's share of a job, on the thread that added it."""

    def run(self, jobs: list[Job], outputs: Outputs) -> None: ...


class PartedWork:
    """A `BatchWork` that runs what is pending whenever its decoded size passes a budget."""

    def __init__(self, runner: Runner) -> None:
        device = runner.device
        self._runner, self._waits_for_hand_over = runner, not takes_any_thread(device)
        self._outputs = Outputs(
            lambda shape, dtype: torch.empty(shape, dtype=dtype, device=device),
            runner.memory_format,
        )
        self._full: list[list[Job]] = []
        self._pending: list[Job] = []
        self._pending_bytes = 0
        self._error: Exception | None = None
        self._lock = threading.Lock()
        # Threads queue here while a part runs, and so decode no further ahead than one more.
        self._running = threading.Lock()

    def add(self, job: Job) -> None:
        budget = self._runner.part_bytes
        pieces = [piece for own in self._runner.prepare(job) for piece in _pieces(own, budget)]
        while pieces:
            with self._lock:
                # No name may hold the pixels, or they would outlive their part while this waits.
                self._pending_bytes += pieces[0][1]
                self._pending.append(pieces.pop(0)[0])
            try:
                if self._pending_bytes >= budget:
                    self._end_part(least_bytes=budget)
            except Exception as error:  # It is the whole part's, so these rows must not be blamed.
                self._error = error

    def finish(self) -> None:
        if self._error is not None:
            raise self._error
        self._end_part(least_bytes=0)

    def hand_over(self) -> None:
        self._run_full_parts()
        self._runner.stream.hand_over(self._outputs.tensors)

    def _end_part(self, least_bytes: int) -> None:
        with self._running:
            with self._lock:
                if not self._pending or self._pending_bytes < least_bytes:
                    return
                self._full.append(self._pending)
                self._pending, self._pending_bytes = [], 0
            if not self._waits_for_hand_over:
                self._run_full_parts()

    def _run_full_parts(self) -> None:
        while self._full:
            # `jobs` keeps the device cache's tensors alive until the device has read them.
            jobs = self._full.pop(0)
            with self._runner.stream.working():
                self._runner.run(jobs, self._outputs)


def by_column(jobs: Sequence[Job]) -> list[Job]:
    """As few jobs as stand for all of `jobs`."""
    jobs = list(filter(None, jobs))
    kinds = ((job.column, job.dtype, job.programs.labels, job.is_loaded) for job in jobs)
    return [Job.joined(picked(jobs, alike)) for alike in groups(kinds).values()]


def gist(error: BaseException) -> str:
    """An error on one line. Compilers and DALI put the cause last, after a long trace."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else '...' + text[-300:]}"


def _pieces(job: Job, budget: int) -> list[tuple[Job, int]]:
    """Runs of rows that fit the budget, each with the memory that it takes beyond its output."""
    if not job:
        return []
    first = job.programs.first
    sizes = 4 * first.outputs * first.size.prod(1) * (job.programs.counts > 1)
    if not job.is_loaded:
        sizes += [3 * source.header.height * source.header.width for source in job.sources]
    else:
        sizes += [pixels.nbytes if type(pixels) is np.ndarray else 0 for pixels in job.sources]
    if sizes.sum() <= budget:
        return [(job, int(sizes.sum()))]
    runs = groups(((sizes.cumsum() - sizes) // budget).tolist()).values()
    return [(job.take(np.array(run)), int(sizes[run].sum())) for run in runs]
