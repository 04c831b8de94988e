"""Collects a batch's jobs, and runs them in parts so that big photos do not exhaust memory."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from operator import itemgetter
from typing import Protocol

import numpy as np

from gpuaug._errors import BadSample
from gpuaug.backends.outputs import Outputs, Task
from gpuaug.device.streams import DeviceStream, takes_any_thread
from gpuaug.samples.jobs import Job


class Runner(Protocol):
    """What a backend does with the jobs that `PartedWork` collects."""

    stream: DeviceStream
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
        self._waits_for_hand_over = not takes_any_thread(outputs.device)
        self._full: list[list[Task]] = []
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
                self._end_part(least_bytes=self._runner.part_bytes)
            except Exception as error:  # It is the whole part's, so this row must not be blamed.
                self._error = error
        return seconds

    def finish(self) -> None:
        if self._error is not None:
            raise self._error
        self._end_part(least_bytes=0)

    def hand_over(self) -> dict[int, BadSample]:
        self._run_full_parts()
        self._runner.stream.hand_over(self._outputs.tensors)
        failed, self._failed = self._failed, {}
        return failed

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
            # `tasks` keeps the device cache's tensors alive until the device has read them.
            tasks = sorted(self._full.pop(0), key=itemgetter(0))
            with self._runner.stream.working():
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
