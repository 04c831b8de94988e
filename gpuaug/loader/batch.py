"""One batch on its way from the sampler to the user."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from queue import SimpleQueue
from time import perf_counter
from typing import TYPE_CHECKING

from gpuaug.loader.failures import failure_of
from gpuaug.loader.fetching import Fetched, Task
from gpuaug.loader.order import Drawn
from gpuaug.samples.marking import Marked
from gpuaug.storage.store import Request, Store, name_of

if TYPE_CHECKING:
    from gpuaug.backends.base import BatchWork

Bell = SimpleQueue[None]
"""Rung by any thread that has moved a batch on, to wake the iterating thread."""


def requests_for(sample: Marked, store: Store) -> dict[Hashable, Request]:
    return {key: store.request(*file) for key, file in sample.files().items()}


class Batch:
    """A feed sets `fetched`, and the crew `is_done`. The iterating thread decides the rest."""

    work: BatchWork | None = None
    fetched: Fetched | None = None
    worker: int | None = None
    is_requested = is_started = is_done = _is_released = False
    finish_seconds = collate_seconds = 0.0

    def __init__(self, drawn: Drawn, task: Task, bell: Bell) -> None:
        self.drawn, self.task, self.bell = drawn, task, bell
        self.requests: list[dict[Hashable, Request] | None] = []
        self.rows: list[int] = []
        self.rows_done = itertools.count(1)
        self.seconds: dict[int, tuple[float, float, float]] = {}
        """For each rendered row: its time in reading, decoding and augmenting."""

    def deliver(self, fetched: Fetched) -> None:
        self.fetched = fetched
        self.drop_errors_if_released(fetched)
        self.bell.put(None)

    def drop_errors_if_released(self, fetched: Fetched) -> None:
        """Errors hold frames that hold them in turn, and a thread may add one after `release`."""
        if self._is_released:
            fetched.failures.clear()
            fetched.error = None

    def request_files(self, store: Store) -> int:
        """Announce the samples' files to slow storage, and return how many were announced."""
        assert self.fetched is not None
        samples = self.fetched.samples
        self.rows = [row for row, sample in enumerate(samples) if sample]
        self.requests, self.is_requested = [None] * len(samples), True
        if not store.reads_ahead:
            return 0
        for row in self.rows:
            self.requests[row] = requests_for(samples[row], store)
        return sum(map(len, filter(None, self.requests)))

    def hand_over(self) -> None:
        """Take the backend's outputs, and note the samples that failed in it."""
        began, work, fetched, self.work = perf_counter(), self.work, self.fetched, None
        if work is not None and fetched is not None:
            for row, problem in work.hand_over().items():
                source = next(iter(self.files_of(row)), None)
                fetched.failures[row] = failure_of(problem, "the backend", source)
        self.finish_seconds += perf_counter() - began

    def files_of(self, row: int) -> list[str]:
        """The names of a fetched sample's files."""
        samples = self.fetched.samples if self.fetched else ()
        sample = samples[row] if row < len(samples) else None
        return [name_of(source) for source, _ in sample.files().values()] if sample else []

    def release(self) -> None:
        """Let go of the bytes and tensors, whoever may still hold the batch itself."""
        self._is_released = True
        for requests in filter(None, self.requests):
            for request in requests.values():
                request.cancel()
        if (fetched := self.fetched) is not None:
            self.drop_errors_if_released(fetched)
        self.requests, self.fetched, self.work = [], None, None
