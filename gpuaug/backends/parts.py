"""Collects a batch's jobs, and runs them in parts so that big photos do not exhaust memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Protocol

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.backends.lane import Lane
from gpuaug.backends.outputs import Outputs, Task
from gpuaug.samples.jobs import Job


class Runner(Protocol):
    """What a backend does with the jobs that `PartedWork` collects."""

    lane: Lane
    part_bytes: int

    def prepare(self, row: int, job: Job) -> Task:
        """The host's share of a job, on the thread that added it."""
        ...

    def run(self, tasks: list[Task], outputs: Outputs) -> dict[int, BadSample]:
        """Render tasks that are in row order, and return the rows that failed."""
        ...


class PartedWork:
    """A `BatchWork` that runs what is pending whenever its decoded size passes a budget."""

    def __init__(self, runner: Runner, outputs: Outputs) -> None:
        self._runner, self._outputs = runner, outputs
        self._pending: list[Task] = []
        self._pending_bytes = 0
        self._failed: dict[int, BadSample] = {}
        self._error: Exception | None = None
        self._lock = threading.Lock()
        # Threads queue here while a part runs, and so decode no further ahead than one more.
        self._running = threading.Lock()

    def add(self, row: int, jobs: Sequence[Job]) -> float:
        began = time.perf_counter()
        tasks = [self._runner.prepare(row, job) for job in jobs]
        seconds = time.perf_counter() - began
        size = sum(map(_working_bytes, tasks))
        with self._lock:
            self._pending += tasks
            self._pending_bytes += size
        del tasks  # Or the pixels would outlive their part while this thread waits.
        if self._pending_bytes >= self._runner.part_bytes:
            try:
                self._run_pending(least_bytes=self._runner.part_bytes)
            except Exception as error:  # It is the whole part's, so this row must not be blamed.
                self._error = error
        return seconds

    def finish(self) -> dict[int, BadSample]:
        if self._error is not None:
            raise self._error
        self._run_pending(least_bytes=0)
        failed, self._failed = self._failed, {}
        return failed

    def hand_over(self) -> None:
        self._runner.lane.hand_over(self._outputs.tensors)

    def _run_pending(self, least_bytes: int) -> None:
        with self._running:
            with self._lock:
                if not self._pending or self._pending_bytes < least_bytes:
                    return
                tasks, self._pending, self._pending_bytes = self._pending, [], 0
            tasks.sort(key=itemgetter(0))
            # `tasks` keeps the device cache's tensors alive until the device has read them.
            with self._runner.lane.working():
                self._failed |= self._runner.run(tasks, self._outputs)


def decoded(row: int, job: Job) -> Task:
    """A task whose pixels are decoded on the host, or come from a cache."""
    return Task(row, job, *job.load())


def gist(error: BaseException) -> str:
    """An error on one line. Compilers and DALI put the cause last, after a long trace."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) <= 300 else '...' + text[-300:]}"


def _working_bytes(task: Task) -> int:
    """The memory that a task takes until it has run, beyond its output."""
    _, job, pixels, first = task
    size = 0
    if pixels is None:
        size = 3 * job.source.header.height * job.source.header.width
    elif type(pixels) is np.ndarray:
        size = pixels.nbytes
    if len(job.program.steps) > 1:
        size += 4 * job.program.channels * first.size[0] * first.size[1]
    return size
