"""Collects a batch's jobs, and runs them in parts so that big photos do not exhaust memory."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch

from gpuaug.backends.base import Outputs
from gpuaug.device import DeviceStream, takes_any_thread
from gpuaug.plan.rows import groups, picked
from gpuaug.samples.jobs import Job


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
