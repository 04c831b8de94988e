"""One batch on its way from the sampler to the user."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from queue import SimpleQueue
from time import perf_counter
from typing import Any

import numpy as np
import torch

from gpuaug.backends.base import BatchWork
from gpuaug.loader.failures import failure_of
from gpuaug.loader.resume.order import IndexBatch
from gpuaug.loader.workers.fetching import Fetched, FetchRequest
from gpuaug.samples.columns import Table
from gpuaug.samples.jobs import Results
from gpuaug.storage.store import Request, Store, name_of


def requests_for(table: Table, position: int, store: Store) -> dict[Hashable, Request]:
    return {key: store.request(*file) for key, file in table.files(position).items()}


class Batch:
    """A feed sets `fetched`, and the render pool `is_done`. Both then put to `wakeups`."""

    work: BatchWork | None = None
    fetched: Fetched | None = None
    worker: int | None = None
    is_requested = is_started = is_done = is_released = False
    serial = _open_tasks = 0
    finish_seconds = collate_seconds = 0.0

    def __init__(
        self, drawn: IndexBatch, request: FetchRequest, wakeups: SimpleQueue[None]
    ) -> None:
        self.drawn, self.request, self.wakeups = drawn, request, wakeups
        self.samples: list[Any] = []
        """Each row's table and position in it, or None where the dataset failed."""
        self.requests: list[dict[Hashable, Request] | None] = []
        self.results, self.read_seconds = Results(0), np.zeros(0)
        self.task_seconds: list[float] = []
        self._lock = threading.Lock()

    def deliver(self, fetched: Fetched) -> None:
        size = 0 if fetched.is_collated else len(fetched.indices)
        self.results, self.read_seconds = Results(size), np.zeros(size)
        self.samples, self.requests = [None] * size, [None] * size
        for table in fetched.tables:
            table.results = self.results
            for position, row in enumerate(table.rows):
                self.samples[row] = table, position
        self.fetched = fetched
        self.drop_errors_if_released(fetched)
        self.wakeups.put(None)

    def count_tasks(self, change: int) -> int:
        """How many of its tasks are not yet done."""
        with self._lock:
            self._open_tasks += change
            return self._open_tasks

    def drop_errors_if_released(self, fetched: Fetched) -> None:
        """Errors hold frames that hold them in turn, and a thread may add one after `release`."""
        if self.is_released:
            fetched.failures.clear()
            for table in fetched.tables:
                table.results.failures.clear()
            fetched.error = None

    def request_files(self, store: Store) -> int:
        """Announce the samples' files to slow storage, and return how many were announced."""
        self.is_requested = True
        tables = self.fetched.tables if self.fetched else ()
        if not store.reads_ahead or not any(table.has_files for table in tables):
            return 0
        self.requests = [requests_for(s[0], s[1], store) if s else None for s in self.samples]
        return sum(map(len, filter(None, self.requests)))

    def hand_over(self) -> None:
        """Take the backend's outputs, and note the samples that failed on the way."""
        began, work, fetched, self.work = perf_counter(), self.work, self.fetched, None
        if work is not None and fetched is not None:
            work.hand_over()
            for row, error in self.results.failures.items():
                if isinstance(error, torch.OutOfMemoryError):
                    raise error
                source = next(iter(self.files_of(row)), None)
                fetched.failures[row] = failure_of(error, "a transform or its backend", source)
        self.finish_seconds += perf_counter() - began

    def files_of(self, row: int) -> list[str]:
        """The names of a fetched sample's files."""
        return [
            name_of(source)
            for table, position in filter(None, self.samples[row : row + 1])
            for source, _ in table.files(position).values()
        ]

    def release(self) -> None:
        """Let go of the bytes and tensors, whoever may still hold the batch itself."""
        self.is_released = True
        for requests in filter(None, self.requests):
            for request in requests.values():
                request.cancel()
        if (fetched := self.fetched) is not None:
            self.drop_errors_if_released(fetched)
        self.requests, self.samples, self.fetched, self.work = [], [], None, None
        self.results = Results(0)
